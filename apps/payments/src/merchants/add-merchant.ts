import { randomBytes } from 'node:crypto';
import type { DataSource } from 'typeorm';
import { withMigratedDatabase } from '../database/data-source.js';
import { hashApiKey, Merchant } from './merchant.entity.js';

export async function addMerchant(
  dataSource: DataSource,
  name: string,
  apiKey: string,
): Promise<void> {
  await dataSource.manager.upsert(Merchant, { name, apiKeyHash: hashApiKey(apiKey) }, [
    'apiKeyHash',
  ]);
}

/** Adds a merchant and returns its new API key, of which only a hash is kept. */
export async function issueApiKey(databaseUrl: string, name: string): Promise<string> {
  const apiKey = `sk_${randomBytes(24).toString('base64url')}`;
  await withMigratedDatabase(databaseUrl, (dataSource) => addMerchant(dataSource, name, apiKey));
  return apiKey;
}
