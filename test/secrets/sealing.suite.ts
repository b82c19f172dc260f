import { BadRequestException } from '@nestjs/common';
import { logs } from '../support/app.js';
import { newKey } from '../support/http-client.js';
import { TOKEN } from './fleet.js';

const UNAVAILABLE = { code: 'idempotency_unavailable' };

/** `records` reads and writes what the fleet's store holds. */
export function sealingTests(fleet, records) {
  let key, id;
  beforeEach(() => void (id = { clientId: 'alice', key: (key = newKey()) }));

  async function expectNothingReadable(id) {
    const { fingerprint, answer } = await records.read(id);
    expect([fingerprint.toString(), answer.headers]).toEqual(['sealed', {}]);
    expect(answer.body.includes(TOKEN)).toBe(false);
  }

  async function expectRefusal(app, request, reason) {
    const { status, json, text } = await app.post('/run', request);
    expect([status, json.code, fleet.script.runs]).toEqual([503, UNAVAILABLE.code, 1]);
    expect(text).not.toContain(TOKEN);
    expect(logs.at(-1)).toMatch(new RegExp(`${request.key}.*${reason}`));
  }

  test('the store holds no body, header or fingerprint, and a retry gets the answer', async () => {
    const request = { key, body: { card: '4242424242424242' } };
    const { status, text } = await fleet.old.post('/passthrough', request);
    await expectNothingReadable(id);
    const headers = { 'x-token': TOKEN };
    const retry = await fleet.old.post('/passthrough', request);
    expect(retry).toMatchObject({ status, text, headers, replayed: true });
    expect((await fleet.old.post('/passthrough', { key, body: {} })).status).toBe(422);
    expect(fleet.script.runs).toBe(1);
  });

  test('a stored failure is sealed', async () => {
    fleet.script.handler = () => Promise.reject(new BadRequestException(TOKEN));
    const { text } = await fleet.old.post('/run', { key });
    await expectNothingReadable(id);
    const retry = await fleet.old.post('/run', { key });
    expect(retry).toMatchObject({ status: 400, text, replayed: true });
  });

  test("a message's reply is sealed, and one that cannot be opened is no dead letter", async () => {
    await fleet.old.ask(key);
    await expectNothingReadable({ clientId: 'consumer:billing', key });
    await expect(fleet.new.ask(key)).rejects.toMatchObject(UNAVAILABLE);
    expect(await fleet.old.ask(key)).toEqual({ token: TOKEN });
    expect([fleet.script.runs, fleet.new.deadLetters]).toEqual([1, []]);
  });

  test('the result of run() is sealed, inside a request too', async () => {
    fleet.script.handler = () => fleet.old.run(key);
    await fleet.old.post('/run');
    await expectNothingReadable(id);
    await expect(fleet.new.run(key)).rejects.toMatchObject(UNAVAILABLE);
    expect(await fleet.old.run(key)).toEqual({ result: { token: TOKEN }, replayed: true });
    expect(fleet.script.runs).toBe(2);
  });

  test('find() opens the record, and forget() needs no key', async () => {
    const { bytes } = await fleet.old.post('/run', { key });
    const { record } = await fleet.old.idempotency.find(id);
    expect([record.answer.body, record.expiresAt > record.createdAt]).toEqual([bytes, true]);
    await expect(fleet.new.idempotency.find(id)).rejects.toMatchObject(UNAVAILABLE);
    expect(await fleet.new.idempotency.forget(id)).toBe(true);
  });

  test.each([
    ['client', () => ({ clientId: 'mallory', key })],
    ['key', () => ({ clientId: 'alice', key: newKey() })],
  ])('a record that is copied to another %s is neither served nor run', async (_, target) => {
    await fleet.old.post('/run', { key });
    const copy = target();
    await records.write(copy, await records.read(id));
    await expectRefusal(fleet.old, { client: copy.clientId, key: copy.key }, 'or copied');
  });

  test.each([
    [
      'a flipped byte',
      ({ body }) => ({ body: body.map((byte, at) => (at === 70 ? ~byte : byte)) }),
    ],
    ['another status', () => ({ status: 200 })],
  ])('a record with %s is neither served nor run', async (_, change) => {
    await fleet.old.post('/run', { key });
    const { fingerprint, answer } = await records.read(id);
    await records.write(id, { fingerprint, answer: { ...answer, ...change(answer) } });
    await expectRefusal(fleet.old, { key }, 'it was changed');
  });

  test.each([
    ['off', 'old'],
    ['old', 'oldFirst'],
    ['oldFirst', 'old'],
    ['oldFirst', 'newFirst'],
    ['newFirst', 'oldFirst'],
    ['newFirst', 'new'],
    ['new', 'newFirst'],
  ])('in a rolling deploy, what "%s" stores is replayed by "%s"', async (first, second) => {
    const { text } = await fleet[first].post('/run', { key });
    expect(await fleet[second].post('/run', { key })).toMatchObject({ text, replayed: true });
  });

  test.each([
    ['off', 'has no .*encryption'],
    ['new', 'not in encryption.keys'],
  ])('"%s" lacks the key, so it answers 503 and leaves the record alone', async (name, reason) => {
    await fleet.old.post('/run', { key });
    await expectRefusal(fleet[name], { key }, reason);
    expect((await fleet.old.post('/run', { key })).replayed).toBe(true);
  });
}

/** For the stores that have steps. */
export function sealedStepTests(fleet) {
  test("a step's result opens after a rotation, and is 503 where the key is missing", async () => {
    const { key, ran } = await interruptAfterStep(fleet);
    for (const name of ['off', 'new']) {
      const { status, json } = await fleet[name].post('/run', { key });
      expect([status, json.code]).toEqual([503, UNAVAILABLE.code]);
    }
    expect(await fleet.newFirst.idempotency.unfinished({ olderThanMs: 0 })).toContainEqual(
      expect.objectContaining({ key, steps: [expect.objectContaining({ result: TOKEN })] }),
    );
    expect((await fleet.newFirst.post('/run', { key, body: { other: 1 } })).status).toBe(422);
    expect(await fleet.newFirst.post('/run', { key })).toMatchObject({ status: 201, text: TOKEN });
    expect(ran).toEqual(['token']);
  });

  test('a handler cannot mistake a result that will not open for a step that failed', async () => {
    const key = newKey();
    fleet.script.handler = async ({ idempotency, run }) => {
      await idempotency.step('order', () => 1);
      if (run === 1) throw new Error('Interrupted');
      const charge = await idempotency.step('charge', () => 'paid').catch(() => 'declined');
      if (run === 2) throw new Error('Interrupted');
      return charge;
    };
    await fleet.oldFirst.post('/run', { key });
    await fleet.newFirst.post('/run', { key });
    expect((await fleet.old.post('/run', { key })).status).toBe(503);
    expect((await fleet.oldFirst.post('/run', { key })).text).toBe('paid');
  });

  test('an operation that began in the clear finishes once encryption is on', async () => {
    const { key, ran } = await interruptAfterStep(fleet, { app: fleet.off });
    expect(await fleet.old.post('/run', { key })).toMatchObject({ status: 201, text: TOKEN });
    expect(ran).toEqual(['token']);
  });
}

/** Leaves an operation with one finished step. Its retry would succeed. */
export async function interruptAfterStep(fleet, { app = fleet.old, client, key = newKey() } = {}) {
  const ran = [];
  let isFirst = true;
  fleet.script.handler = async ({ idempotency }) => {
    const token = await idempotency.step('token', () => (ran.push('token'), TOKEN));
    if (isFirst) throw new Error('Interrupted');
    return token;
  };
  expect((await app.post('/run', { key, client })).status).toBe(500);
  isFirst = false;
  return { key, ran };
}
