import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { createDatabase } from '../support/database.js';
import { sealedFormatTests } from './sealed.suite.js';
import { CREATE_CHARGES } from './side-by-side.suite.js';

let database;

sealedFormatTests({
  async prepare() {
    database = await createDatabase();
    await queryOnce(database.directUrl, CREATE_CHARGES);
    return { database };
  },
  insert: ({ clientId, key, status, body }) =>
    queryOnce(
      database.directUrl,
      `INSERT INTO idempotency_keys VALUES ($1, $2, 'sealed', $3, '{}', $4, now(), now() + '1 day')`,
      [clientId, key, status, body],
    ),
});
