import { randomBytes } from 'node:crypto';
import { existsSync } from 'node:fs';
import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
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
  const dataDir = process.env.DATA_DIR || '.data/postgres';
  const postgres = await LocalPostgres.start({ dataDir });
  try {
    const config = new Config(postgres.url, {
      webhookSecret: DEMO_WEBHOOK_SECRET,
      encryptionKeys: [await encryptionKeyIn(dataDir)],
    });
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

/** Made at the first start. A deployment keeps its key away from its data. */
async function encryptionKeyIn(folder: string): Promise<string> {
  const file = join(folder, 'encryption-key');
  if (!existsSync(file)) await writeFile(file, randomBytes(32).toString('base64'), { mode: 0o600 });
  return readFile(file, 'utf8');
}

function welcome(url: string, databaseUrl: string): string {
  return `
Payments API: ${url}/docs (API key: ${DEMO_API_KEY})
Database:     ${databaseUrl}

Run this twice. The second answer is a replay, and the card is charged once:

curl -i ${url}/payments -H 'Authorization: Bearer ${DEMO_API_KEY}' -H 'Idempotency-Key: order-1' -H 'Content-Type: application/json' -d '{"amount":1999,"currency":"USD","card":"tok_approved"}'

Ctrl-C stops the app and its database. The data is kept.`;
}
