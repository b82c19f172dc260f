import { storeContract } from 'nestjs-idempotency-keys/testing';
import { DataSource } from 'typeorm';
import { PostgresStore } from '../../libs/idempotency/src/postgres/postgres.store.js';
import { createDatabase } from '../support/database.js';

describe.each(['READ COMMITTED', 'SERIALIZABLE'])('the Postgres store at %s', (isolationLevel) => {
  let dataSource, store;
  beforeAll(async () => {
    const { url } = await createDatabase();
    dataSource = await new DataSource({ type: 'postgres', url, isolationLevel }).initialize();
    store = await PostgresStore.open(dataSource);
  });
  afterAll(() => store.close().then(() => dataSource.destroy()));

  for (const { name, run } of storeContract({ store: () => store, rollsBack: true })) {
    test(name, run);
  }
});
