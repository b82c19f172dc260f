import { randomBytes } from 'node:crypto';
import { ClientTCP, Transport } from '@nestjs/microservices';
import { lastValueFrom } from 'rxjs';
import { freePort } from '../../libs/local-postgres/src/index.js';
import { logs } from '../support/app.js';
import { SAME_HOST } from '../support/released.js';
import { closeConsumers, consumer, startConsumers } from '../support/scripted.consumer.js';
import { scripted } from '../support/scripted.controller.js';

export const TOKEN = 'refresh-token-of-alice';
const [OLD, NEW] = [1, 2].map(() => randomBytes(32).toString('base64'));

/** The key lists of a deploy that switches encryption on, and of those that then rotate the key. */
const KEYS = { off: undefined, old: [OLD], oldFirst: [OLD, NEW], newFirst: [NEW, OLD], new: [NEW] };

/** One instance for each key list, all on one store. `store()` gives a store other than Postgres. */
export function useFleet(store) {
  const { script, controller } = scripted();
  const fleet = { script };
  const work = () => (script.runs++, { token: TOKEN });
  const key = (context) => context.switchToRpc().getData().id;
  const billing = consumer({ replies: true, options: { key, consumer: 'billing' }, handler: work });

  async function start(keys) {
    const address = { host: '127.0.0.1', port: await freePort() };
    const t = await startConsumers({ transport: Transport.TCP, options: address }, [billing], {
      controllers: [controller],
      database: fleet.off?.database,
      options: { store: store?.(), encryption: keys && { keys } },
    });
    return {
      ...t,
      post: (path, request) => t.post(path, { headers: SAME_HOST, ...request }),
      run: (key, clientId = 'alice') => t.idempotency.run({ clientId, key }, work),
      ask(id) {
        const client = new ClientTCP(address);
        return lastValueFrom(client.send('charge', { id })).finally(() => client.close());
      },
    };
  }

  beforeAll(async () => {
    for (const [name, keys] of Object.entries(KEYS)) fleet[name] = await start(keys);
  });
  beforeEach(() => {
    script.runs = logs.length = 0;
    script.handler = ({ response }) => {
      response?.header('x-token', TOKEN);
      return { token: TOKEN };
    };
  });
  afterAll(closeConsumers);
  return fleet;
}

/** Reads and writes records as they are stored, behind the app's back. */
export const rawRecordsOf = (store) => ({
  read: async (id) => (await store().find(id)).record,
  async write(id, record) {
    await store().forget(id);
    const times = { ttlMs: 60_000, timeoutMs: 60_000, patienceMs: 60_000 };
    await (await store().claim({ id, ...times })).claim.commit(record);
  },
});
