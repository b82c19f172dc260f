import { AsyncResource } from 'node:async_hooks';
import type { Requests } from '../postgres/session.js';
import { findPrismaClients, joinPrisma, type PrismaClient } from './prisma.js';
import { TransactionCall } from './transaction-call.js';

type Rows = Promise<{ rows?: unknown[] }>;

interface DrizzleTransactions {
  transaction(work: (inner: DrizzleTransactions) => unknown, config?: unknown): unknown;
}

interface Drizzle {
  _: { session: DrizzleTransactions };
  execute(sql: string): Rows;
}

interface Kysely {
  transaction(): object;
  withoutPlugins(): { executeQuery(compiled: object): Rows };
}

/** One of the app's clients, known by its shape, so that no layer is imported. */
interface Client {
  name: string;
  select(sql: string): Rows;
  join(requests: Requests): void;
}

function recognize(client: unknown, index: number): Client {
  const { _originalClient: prisma, _: drizzle } = Object(client) as Partial<PrismaClient & Drizzle>;
  if (prisma) {
    return {
      name: 'Prisma',
      select: async (sql) => ({ rows: await prisma.$queryRawUnsafe(sql) }),
      join: (requests) => joinPrisma(prisma, requests),
    };
  }
  if (drizzle?.session) {
    return {
      name: 'Drizzle',
      select: (sql) => (client as Drizzle).execute(sql),
      join: (requests) => joinDrizzle(drizzle.session, requests),
    };
  }
  if ('withoutPlugins' in Object(client)) {
    const kysely = client as Kysely;
    const query = { kind: 'RawNode' };
    return {
      name: 'Kysely',
      select: (sql) => kysely.withoutPlugins().executeQuery({ sql, parameters: [], query }),
      join: (requests) => joinKysely(kysely, requests),
    };
  }
  throw new TypeError(
    `IdempotencyModule: clients[${index}] is no Prisma, Drizzle or Kysely client.`,
  );
}

function joinDrizzle(outer: DrizzleTransactions, requests: Requests): DrizzleTransactions {
  const transaction = outer.transaction.bind(outer);
  // Assigned straight to a property, V8 would put the function, and so the request, in old space.
  const scoped: DrizzleTransactions['transaction'] = (work, config) =>
    requests.current
      ? TransactionCall.run(requests, () =>
          transaction((inner) => work(joinDrizzle(inner, requests)), config),
        )
      : transaction(work, config);
  outer.transaction = scoped;
  return outer;
}

/** Changes the builder's class, since `withSchema()` and the like make new clients. */
function joinKysely(kysely: Kysely, requests: Requests): void {
  const builder = Object.getPrototypeOf(kysely.transaction()) as {
    execute: (this: unknown, work: (inner: unknown) => unknown) => unknown;
  };
  const { execute } = builder;
  builder.execute = function (work) {
    if (!requests.current) return execute.call(this, work);
    const caller = new AsyncResource('KyselyTransaction');
    // A call that is still new has sent its BEGIN to another database, and must claim none of ours.
    const scoped = (inner: unknown): unknown =>
      TransactionCall.current()?.state === 'new'
        ? caller.runInAsyncScope(work, undefined, inner)
        : work(inner);
    return TransactionCall.run(requests, () => execute.call(this, scoped));
  };
}

/** Call it inside a request, where each client must prove that it reaches the transaction. */
export async function joinClients(
  {
    pool,
    clients: listed = [],
  }: { pool: { query(sql: string): unknown }; clients?: readonly unknown[] },
  requests: Requests,
  providers: unknown[],
): Promise<void> {
  const clients = listed.map(recognize);
  const known = listed.map((client) => (client as Partial<PrismaClient>)._originalClient);
  if (findPrismaClients(providers, pool).some((found) => !known.includes(found))) {
    throw new Error(
      'IdempotencyModule: a Prisma client uses "pool", and would run one request\'s queries in ' +
        'another\'s transaction. Add it to "clients".',
    );
  }
  const sql = 'SELECT txid_current()::text AS id';
  const idIn = ({ rows }: Awaited<Rows>): unknown => (rows?.[0] as { id: string } | undefined)?.id;
  for (const [index, client] of clients.entries()) {
    if (idIn(await client.select(sql)) !== idIn(await (pool.query(sql) as Rows))) {
      throw new Error(
        `IdempotencyModule: clients[${index}], a ${client.name} client, does not reach the request's ` +
          'transaction. Make it with the very pool that "pool" is, and install only one copy of pg.',
      );
    }
    client.join(requests);
  }
}
