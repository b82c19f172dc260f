import { DataSource } from 'typeorm';
import { LocalPostgres } from '../../../libs/local-postgres/src/index.js';
import { AppModule } from './app.module.js';
import { Config } from './config.js';
import { addMerchant } from './merchants/add-merchant.js';
import { onStopSignal, serve } from './serve.js';

const DEMO_API_KEY = 'demo_key';
const DEMO_WEBHOOK_SECRET = 'demo_secret';

/** Runs the app on a Postgres of its own, with a demo merchant. */
export async function serveOnPrivateDatabase(): Promise<void> {
  const postgres = await LocalPostgres.start({ dataDir: process.env.DATA_DIR || '.data/postgres' });
  try {
    const secret = process.env.PROCESSOR_WEBHOOK_SECRET || DEMO_WEBHOOK_SECRET;
    const config = new Config(postgres.url, secret);
    const app = await serve(AppModule.forRoot(config), config);
    await addMerchant(app.get(DataSource), 'Demo shop', DEMO_API_KEY);
    onStopSignal(async () => {
      await app.close();
      await postgres.stop();
    });
    console.log(welcome(await app.getUrl(), postgres.url));
  } catch (error) {
    await postgres.stop();
    throw error;
  }
}

function welcome(url: string, databaseUrl: string): string {
  return `
Payments API: ${url}/docs (API key: ${DEMO_API_KEY})
Database:     ${databaseUrl}

Run this twice. The second answer is a replay, and the card is charged once:

curl -i ${url}/payments -H 'Authorization: Bearer ${DEMO_API_KEY}' -H 'Idempotency-Key: order-1' -H 'Content-Type: application/json' -d '{"amount":1999,"currency":"USD","card":"tok_approved"}'

Ctrl-C stops the app and its database. The data is kept.`;
}
