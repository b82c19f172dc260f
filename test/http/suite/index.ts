import { PLATFORMS } from '../../support/app.js';
import { answerTests } from './answers.js';
import { callerTests } from './callers.js';
import { fingerprintTests } from './fingerprints.js';
import { keyTests } from './keys.js';
import { streamTests } from './streams.js';

/** What holds on every platform and store. `store` makes one; without it, Postgres is used. */
export function httpSuite(store) {
  describe.each(PLATFORMS)('on %s', (platform) => {
    for (const tests of [keyTests, fingerprintTests, callerTests, answerTests, streamTests])
      tests({ platform, store });
  });
}
