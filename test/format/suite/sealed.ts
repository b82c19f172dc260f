import { readFileSync } from 'node:fs';
import { newKey } from '../../support/http-client.js';
import { startCurrent, startReleased } from '../../support/released.js';
import { CALLS } from '../calls.js';
import { readFixture } from './side-by-side.js';

const { encryptionKey, records } = JSON.parse(
  readFileSync('test/format/format-2-sealed.json', 'utf8'),
);

/**
 * `prepare()` resolves to the apps' settings, and `insert(record)` puts a record in their store.
 * `refusal` is how the release answers a sealed record there.
 */
export function sealedFormatTests({ prepare, insert, refusal }) {
  let released, current;

  beforeAll(async () => {
    const settings = await prepare();
    released = await startReleased(settings);
    current = await startCurrent({
      ...settings,
      options: { encryption: { keys: [encryptionKey] } },
    });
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
    'the release neither serves nor runs a sealed "%s"',
    async (name) => {
      const key = newKey();
      const answer = await CALLS[name](current, key);
      const refused = await CALLS[name](released, key).catch((error) => error);
      expect([refused.status, (await released.state()).runs]).toEqual([refusal, 0]);
      expect(await CALLS[name](current, key)).toEqual(answer);
    },
  );

  test('the release does not run a sealed event, and gives it up only after a 422', async () => {
    const key = newKey();
    await CALLS.event(current, key);
    const isGivenUp = await CALLS.event(released, key).then(
      () => true,
      () => false,
    );
    expect([isGivenUp, (await released.state()).runs]).toEqual([refusal === 422, 0]);
  });
}
