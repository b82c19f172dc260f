// The same few operations on each data layer, written as that layer's users would write them.
//
// Each adapter resolves to the module's `options`, and to a `db`. `transaction()` and `handMade()`
// give their callback a `db` of that transaction. Where the layer's queries are lazy, so is `insert()`.
import pg from 'pg';
import { prismaClientClass } from './prisma-client.js';

export const TABLES = `
  CREATE TABLE charges (id serial PRIMARY KEY, reference text NOT NULL UNIQUE,
    amount int NOT NULL CHECK (amount >= 0));
  CREATE TABLE lines (id serial PRIMARY KEY, charge_id int NOT NULL REFERENCES charges,
    price int NOT NULL CHECK (price > 0))`;

const IN_ORDER = 'SELECT reference FROM charges ORDER BY id';

let savepointCount = 0;

/** What a layer has no way of its own for. */
function withDefaults(db) {
  const whole = {
    batch: (references) =>
      whole.transaction((inner) => Promise.all(references.map((each) => inner.insert(each)))),
    handMade: (work) => whole.transaction(work),
    async transaction(work) {
      const name = `own_${++savepointCount}`;
      await db.sql(`SAVEPOINT ${name}`);
      try {
        const result = await work(whole);
        await db.sql(`RELEASE SAVEPOINT ${name}`);
        return result;
      } catch (error) {
        await db.sql(`ROLLBACK TO SAVEPOINT ${name}`);
        throw error;
      }
    },
    async *stream() {
      await db.sql(`DECLARE own NO SCROLL CURSOR FOR ${IN_ORDER}`);
      for (let rows; (rows = await db.sql('FETCH 2 FROM own')).length;) yield* rows;
    },
    ...db,
  };
  return whole;
}

async function byHand(client, work, level?) {
  try {
    await client.query(level ? `BEGIN ISOLATION LEVEL ${level}` : 'BEGIN');
    const result = await work();
    await client.query('COMMIT');
    return result;
  } catch (error) {
    await client.query('ROLLBACK');
    throw error;
  } finally {
    client.release();
  }
}

async function plainPg(pool) {
  const { default: QueryStream } = await import('pg-query-stream');
  const on = (client) => {
    const sql = async (text, values?) => (await client.query(text, values)).rows;
    return {
      sql,
      insert: (reference, amount = 1) =>
        sql('INSERT INTO charges (reference, amount) VALUES ($1, $2)', [reference, amount]),
      find: async (reference) =>
        (await sql('SELECT * FROM charges WHERE reference = $1', [reference]))[0],
      add: (reference, amount) =>
        sql('UPDATE charges SET amount = amount + $2 WHERE reference = $1', [reference, amount]),
      stream: () => client.query(new QueryStream(IN_ORDER, [], { batchSize: 2 })),
    };
  };
  const transaction = async (work, level?) => {
    const client = await pool.connect();
    return byHand(client, () => work(withDefaults(on(client))), level);
  };
  return { clients: [], db: withDefaults({ ...on(pool), transaction, handMade: transaction }) };
}

async function prisma(pool) {
  const { PrismaPg } = await import('@prisma/adapter-pg');
  const client = new (prismaClientClass())({ adapter: new PrismaPg(pool) });
  const LEVELS = { 'READ COMMITTED': 'ReadCommitted', SERIALIZABLE: 'Serializable' };
  const on = (own) => {
    const insert = (reference, amount = 1) => own.charge.create({ data: { reference, amount } });
    return withDefaults({
      insert,
      sql: (text, values = []) => own.$queryRawUnsafe(text, ...values),
      find: async (reference) =>
        (await own.charge.findUnique({ where: { reference } })) ?? undefined,
      add: (reference, increment) =>
        own.charge.updateMany({ where: { reference }, data: { amount: { increment } } }),
      transaction: (work, level?) =>
        own.$transaction((inner) => work(on(inner)), {
          isolationLevel: LEVELS[level],
          // Prisma's own limits are too short for a busy machine.
          ...{ maxWait: 30_000, timeout: 30_000 },
        }),
      ...(own === client && {
        batch: (references) => own.$transaction(references.map((each) => insert(each))),
      }),
    });
  };
  return { clients: [client], db: on(client) };
}

async function drizzle(pool) {
  const { eq, sql } = await import('drizzle-orm');
  const { drizzle: open } = await import('drizzle-orm/node-postgres');
  const { integer, pgTable, serial, text } = await import('drizzle-orm/pg-core');
  const charges = pgTable('charges', { id: serial(), reference: text(), amount: integer() });
  const statement = (raw, values = []) =>
    sql.join(raw.split(/\$(\d)/).map((part, i) => (i % 2 ? values[part - 1] : sql.raw(part))));
  const on = (own) =>
    withDefaults({
      sql: async (raw, values) => (await own.execute(statement(raw, values))).rows,
      insert: (reference, amount = 1) =>
        own.insert(charges).values({ reference, amount }).returning(),
      find: async (reference) =>
        (await own.select().from(charges).where(eq(charges.reference, reference)))[0],
      add: (reference, amount) =>
        own
          .update(charges)
          .set({ amount: sql`amount + ${amount}` })
          .where(eq(charges.reference, reference)),
      transaction: (work, level?) =>
        own.transaction(
          (inner) => work(on(inner)),
          level && { isolationLevel: level.toLowerCase() },
        ),
    });
  const client = open(pool);
  return { clients: [client], db: on(client) };
}

async function kysely(pool) {
  const { CompiledQuery, Kysely, PostgresDialect } = await import('kysely');
  const { default: cursor } = await import('pg-cursor');
  const on = (own) => ({
    sql: async (text, values) => (await own.executeQuery(CompiledQuery.raw(text, values))).rows,
    insert: (reference, amount = 1) =>
      own.insertInto('charges').values({ reference, amount }).returningAll().execute(),
    find: (reference) =>
      own.selectFrom('charges').selectAll().where('reference', '=', reference).executeTakeFirst(),
    add: (reference, amount) =>
      own
        .updateTable('charges')
        .set((eb) => ({ amount: eb('amount', '+', amount) }))
        .where('reference', '=', reference)
        .execute(),
    stream: () => own.selectFrom('charges').select('reference').orderBy('id').stream(2),
  });
  const client = new Kysely({ dialect: new PostgresDialect({ pool, cursor }) });
  // Apps make such copies, before the module starts and after.
  const copy = client.withSchema('public');
  const db = withDefaults({
    ...on(client),
    transaction: (work, level?) =>
      (level
        ? copy.transaction().setIsolationLevel(level.toLowerCase())
        : copy.transaction()
      ).execute((inner) => work(withDefaults(on(inner)))),
    async handMade(work) {
      const inner = await client.startTransaction().execute();
      const result = await work(withDefaults(on(inner))).catch(async (error) => {
        await inner.rollback().execute();
        throw error;
      });
      await inner.commit().execute();
      return result;
    },
  });
  return { clients: [client], db };
}

async function typeorm(url, max) {
  const { DataSource, EntitySchema } = await import('typeorm');
  const { handMade } = await import('../support/hand-made.js');
  const Charge = new EntitySchema({
    name: 'charges',
    columns: {
      id: { type: 'int', primary: true, generated: true },
      reference: { type: 'text' },
      amount: { type: 'int' },
    },
  });
  const dataSource = new DataSource({ type: 'postgres', url, poolSize: max, entities: [Charge] });
  await dataSource.initialize();
  const on = (manager) =>
    withDefaults({
      sql: (text, values) => manager.query(text, values),
      insert: (reference, amount = 1) => manager.insert(Charge, { reference, amount }),
      find: async (reference) => (await manager.findOneBy(Charge, { reference })) ?? undefined,
      add: (reference, amount) => manager.increment(Charge, { reference }, 'amount', amount),
      transaction: (work, level?) =>
        manager.transaction(...(level ? [level] : []), (inner) => work(on(inner))),
      async *stream() {
        yield* await manager.queryRunner.stream(IN_ORDER);
      },
    });
  const db = {
    ...on(dataSource.manager),
    handMade: (work) => handMade(dataSource, (runner) => work(on(runner.manager))),
  };
  return { db, options: { dataSource }, close: () => dataSource.destroy() };
}

const onPool = (adapter) => async (connectionString, max) => {
  const pool = new pg.Pool({ connectionString, max });
  const { db, clients } = await adapter(pool);
  return { db, pool, client: clients[0], options: { pool, clients }, close: () => pool.end() };
};

export const ADAPTERS = {
  TypeORM: typeorm,
  pg: onPool(plainPg),
  Prisma: onPool(prisma),
  Drizzle: onPool(drizzle),
  Kysely: onPool(kysely),
};

/** The SQLSTATE, wherever the layer keeps it. */
export function stateOf(error) {
  const { meta, cause, code, originalCode } = error ?? {};
  const inner = meta?.driverAdapterError ?? cause;
  return originalCode ?? (inner ? stateOf(inner) : code);
}
