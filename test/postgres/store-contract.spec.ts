import { storeContract } from 'nestjs-idempotency-keys/testing';
import { DataSource } from 'typeorm';
import { openStore } from '../../libs/idempotency/src/nest/open-store.js';
import { createDatabase } from '../support/database.js';

describe.each(['READ COMMITTED', 'SERIALIZABLE'])('the Postgres store at %s', (isolationLevel) => {
  let dataSource, stores;
  let made = 0;
  beforeAll(async () => {
    const { url } = await createDatabase();
    dataSource = await new DataSource({ type: 'postgres', url, isolationLevel }).initialize();
    stores = [
      await openStore({ dataSource }, new Map()),
      await openStore({ dataSource }, new Map()),
    ];
  });
  afterAll(() =>
    Promise.all(stores.map((store) => store.close())).then(() => dataSource.destroy()),
  );

  for (const { name, run } of storeContract({
    store: () => stores[made++ % 2],
    rollsBack: true,
  })) {
    test(name, run);
  }
});
