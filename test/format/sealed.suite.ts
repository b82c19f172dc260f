import { readFileSync } from 'node:fs';
import { newKey } from '../support/http-client.js';
import { startCurrent, startReleased } from '../support/released.js';
import { CALLS } from './calls.js';
import { readFixture } from './side-by-side.suite.js';

const { encryptionKey, records } = JSON.parse(
  readFileSync('test/format/format-2-sealed.json', 'utf8'),
);

/** `prepare()` resolves to the apps' settings, and `insert(record)` puts a record in their store. */
export function sealedFormatTests({ prepare, insert }) {
  let released, current;

  beforeAll(async () => {
    const settings = { ...(await prepare()), options: { encryption: { keys: [encryptionKey] } } };
    released = await startReleased(settings);
    current = await startCurrent(settings);
    for (const record of records) {
      await insert({ ...record, body: Buffer.from(record.body, 'base64') });
    }
  });

  afterAll(() => Promise.all([released?.stop(), current?.stop()]));

  test.each(records.map(({ call }) => call))('the sealed "%s" is replayed', async (name) => {
    expect(await CALLS[name](current, name)).toEqual(readFixture().postgres.answers[name]);
    expect((await current.state()).runs).toBe(0);
  });

  test.each(['request', 'declined', 'reply', 'run'])(
    'the release replays a sealed "%s"',
    async (name) => {
      const key = newKey();
      const answer = await CALLS[name](current, key);
      expect(await CALLS[name](released, key)).toEqual(answer);
      expect((await released.state()).runs).toBe(0);
    },
  );
}
