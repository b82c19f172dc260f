import { PLATFORMS } from '../../support/app.js';
import { answerTests } from './answers.js';
import { fingerprintTests } from './fingerprints.js';
import { keyTests } from './keys.js';

/** What holds on every platform and store. `store` makes one; without it, Postgres is used. */
export function httpSuite(store) {
  describe.each(PLATFORMS)('on %s', (platform) => {
    for (const tests of [keyTests, fingerprintTests, answerTests]) tests({ platform, store });
  });
}
