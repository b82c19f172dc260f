// Pays in a step and then books, on the layer that LAYER names. It stalls before its last commit.
import { ADAPTERS } from './adapters.js';
import { listen } from './app.js';

const { LAYER, DATABASE_URL, PORT } = process.env;
const { db, options } = await ADAPTERS[LAYER](DATABASE_URL, 4);

await listen({
  options,
  port: Number(PORT),
  async handle(_, idempotency) {
    await idempotency.step('pay', async () => void (await db.insert('paid')));
    await db.transaction((inner) => inner.insert('booked'));
    await idempotency.outsideTransaction(() => db.insert('stalled'));
    await new Promise(() => {});
  },
});
