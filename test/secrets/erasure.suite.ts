import { newKey } from '../support/http-client.js';
import { gate } from '../support/waiting.js';
import { interruptAfterStep } from './sealing.suite.js';

export function erasureTests(fleet) {
  const forgetClient = (clientId) => fleet.off.idempotency.forgetClient(clientId);

  test("forgetClient() removes one client's keys, sealed or not, and they can run again", async () => {
    const [client, other] = [newKey(), newKey()];
    await fleet.old.post('/run', { client, key: 'sealed' });
    await fleet.off.run('clear', client);
    await fleet.off.run('clear', other);
    expect([await forgetClient(client), await forgetClient(client)]).toEqual([2, 0]);
    expect((await fleet.old.post('/run', { client, key: 'sealed' })).replayed).toBe(false);
    expect((await fleet.off.run('clear', other)).replayed).toBe(true);
  });

  test("a client's id is no pattern, and cannot reach a consumer's keys", async () => {
    const ids = ['a%', 'a_', 'a*', 'ab', "a' OR ''='", 'A%', 'consumer:billing', 42];
    const message = newKey();
    await fleet.old.ask(message);
    for (const id of ids) await fleet.old.run('k', id);
    for (const id of ids) expect([id, await forgetClient(id)]).toEqual([id, 1]);
    expect(await fleet.old.idempotency.find({ consumer: 'billing', key: message })).toBeDefined();
  });

  test.each([undefined, null, '', {}, 'a\0'])('forgetClient(%j) is refused', (id) =>
    expect(forgetClient(id)).rejects.toThrow(/client/i),
  );

  test("called in afterCommit(), it also removes the request's own answer", async () => {
    const [client, done] = [newKey(), gate()];
    fleet.script.handler = ({ idempotency }) =>
      idempotency.afterCommit(() => idempotency.forgetClient(client).then(done.open));
    await fleet.old.run('earlier', client);
    await fleet.old.post('/run', { client });
    expect(await done.pass()).toBe(2);
  });

  test('a running request keeps its key, which a second call then removes', async () => {
    const [client, hold] = [newKey(), gate()];
    fleet.script.handler = hold.pass;
    const running = fleet.old.post('/run', { client });
    await hold.reached;
    const removed = await forgetClient(client).finally(hold.open);
    expect([removed, (await running).status, await forgetClient(client)]).toEqual([0, 201, 1]);
  });
}

/** For the stores that have steps. */
export function stepErasureTests(fleet) {
  test('forgetClient() removes an unfinished operation with its steps, as one key', async () => {
    const client = newKey();
    const { key, ran } = await interruptAfterStep(fleet, { client });
    expect(await fleet.off.idempotency.forgetClient(client)).toBe(1);
    expect(await fleet.old.idempotency.find({ clientId: client, key })).toBeUndefined();
    expect((await fleet.old.post('/run', { client, key })).status).toBe(201);
    expect(ran).toEqual(['token', 'token']);
  });

  test.each(['old', 'off'])('on "%s", it spares the steps of a running request', async (name) => {
    const [client, key, hold] = [newKey(), newKey(), gate()];
    let steps = 0;
    fleet.script.handler = async ({ idempotency, run }) => {
      await idempotency.step('count', () => ++steps);
      if (run === 1) await hold.pass().then(() => Promise.reject(new Error('Interrupted')));
    };
    const running = fleet.old.post('/run', { client, key });
    await hold.reached;
    const removed = await fleet[name].idempotency.forgetClient(client).finally(hold.open);
    await running;
    const { status } = await fleet.old.post('/run', { client, key });
    expect({ removed, status, steps }).toEqual({ removed: 0, status: 201, steps: 1 });
  });
}
