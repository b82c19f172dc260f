import { PLATFORMS } from '../support/app.js';
import { answerTests } from './answers.suite.js';
import { callerTests } from './callers.suite.js';
import { fingerprintTests } from './fingerprints.suite.js';
import { keyTests } from './keys.suite.js';
import { streamTests } from './streams.suite.js';

/** What holds on every platform and store. `store` makes one; without it, Postgres is used. */
export function httpSuite(store) {
  describe.each(PLATFORMS)('on %s', (platform) => {
    for (const tests of [keyTests, fingerprintTests, callerTests, answerTests, streamTests])
      tests({ platform, store });
  });
}
