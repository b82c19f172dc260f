import { randomUUID } from 'node:crypto';
import { Catch, UseFilters } from '@nestjs/common';
import { RpcException } from '@nestjs/microservices';
import { EMPTY, throwError } from 'rxjs';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { preparedDatabase } from '../support/scripted.consumer.js';

function catchAll(handle) {
  @Catch()
  class CatchAll {
    catch = (error, host) => handle(error, host.switchToRpc().getContext());
  }
  return UseFilters(new CatchAll());
}

/** What apps' catch-all filters make of an error. The last two are for RabbitMQ. */
export const FILTERS = {
  swallows: catchAll(() => EMPTY),
  wraps: catchAll((error) => throwError(() => new RpcException(error.message).getError())),
  throws: catchAll(() => Promise.reject(new TypeError('response.status is not a function'))),
  rejects: catchAll((_, it) => (it.getChannelRef().reject(it.getMessage(), false), EMPTY)),
  requeues: catchAll((_, it) => (it.getChannelRef().nack(it.getMessage()), EMPTY)),
};

const renamed = (table) => [
  `ALTER TABLE ${table} RENAME TO away`,
  `ALTER TABLE away RENAME TO ${table}`,
];
const revoked = (right, table) => [
  `REVOKE ${right} ON ${table} FROM PUBLIC`,
  `GRANT ${right} ON ${table} TO PUBLIC`,
];

/** A title, the statement that breaks the store, and the one that mends it. */
export const STORE_FAULTS = [
  ['the key table is missing', ...renamed('idempotency_keys')],
  ['the key table cannot be written', ...revoked('INSERT', 'idempotency_keys')],
  ['the key table cannot be read', ...revoked('SELECT', 'idempotency_keys')],
  ['the step table is missing', ...renamed('idempotency_steps')],
  ['a step cannot be finished', ...revoked('UPDATE', 'idempotency_steps')],
  [
    'a column has another type',
    'ALTER TABLE idempotency_keys ALTER body TYPE int USING 0',
    `ALTER TABLE idempotency_keys ALTER body TYPE bytea USING ''`,
  ],
];

/** A database whose user owns nothing, and has the rights that PUBLIC has. */
export async function databaseOfAnother() {
  const database = await preparedDatabase();
  const url = new URL(database.directUrl);
  url.username = url.password = `app_${randomUUID().slice(0, 8)}`;
  await queryOnce(
    database.directUrl,
    `CREATE ROLE ${url.username} LOGIN PASSWORD '${url.password}';
     REVOKE CREATE ON SCHEMA public FROM PUBLIC;
     GRANT ALL ON charges, charges_id_seq, idempotency_keys, idempotency_steps TO PUBLIC`,
  );
  return { ...database, url: url.href };
}
