import { storeContract } from 'nestjs-idempotency-keys/testing';
import { DataSource } from 'typeorm';
import { openStore } from '../../../libs/idempotency/src/typeorm/open-store.js';
import { createDatabase } from '../../support/database.js';

export function storeContractTests() {
  describe.each(['READ COMMITTED', 'SERIALIZABLE'])(
    'the Postgres store at %s',
    (isolationLevel) => {
      let dataSource, store;
      beforeAll(async () => {
        const { url } = await createDatabase();
        dataSource = await new DataSource({ type: 'postgres', url, isolationLevel }).initialize();
        store = await openStore(dataSource, []);
      });
      afterAll(() => store.close().then(() => dataSource.destroy()));

      for (const { name, run } of storeContract({ store: () => store, rollsBack: true })) {
        test(name, run);
      }
    },
  );
}
