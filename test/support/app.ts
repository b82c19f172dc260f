import 'reflect-metadata';
import { Module } from '@nestjs/common';
import { APP_GUARD, NestFactory } from '@nestjs/core';
import { getDataSourceToken, TypeOrmModule } from '@nestjs/typeorm';
import { IdempotencyModule, IdempotencyService } from 'nestjs-idempotency-keys';
import pg from 'pg';
import { Charge } from './charge.entity.js';
import { createDatabase } from './database.js';
import { send } from './http-client.js';
import { inLongForm } from './long-form.js';

export const PLATFORMS = ['express', 'fastify'];

/** For logic that does not depend on the platform. */
export const ANY_PLATFORM = ['express', ...inLongForm('fastify')];

/** Loads only the platform that is asked for, because loading is most of what a start costs. */
async function adapterFor(platform, fastifyOptions) {
  return platform === 'fastify'
    ? new (await import('@nestjs/platform-fastify')).FastifyAdapter(fastifyOptions)
    : new (await import('@nestjs/platform-express')).ExpressAdapter();
}

/** Stands in for authentication: the x-client header becomes `request.user.id`. */
const clientGuard = {
  provide: APP_GUARD,
  useValue: {
    canActivate(context) {
      if (context.getType() !== 'http') return true;
      const request = context.switchToHttp().getRequest();
      const id = request.headers['x-client'];
      if (id) request.user ??= { id };
      return true;
    },
  },
};

/** Nest's logger is process-wide, and so is this record of it. */
export const logs = [];
const record = (...parts) => logs.push(parts.map((part) => part?.stack ?? part).join(' '));
export const logger = { log: record, warn: record, error: record };

export function moduleOf(metadata) {
  @Module(metadata)
  class TestModule {}
  return TestModule;
}

/**
 * Starts a real app on a loopback port, with a database of its own unless it is given one.
 * `options` go to the library, `typeorm` to the data source; `setUp(app)` runs before it listens.
 */
export async function startApp(config = {}) {
  const { platform = 'express', controllers, providers = [], imports = [], options } = config;
  const database = config.database ?? (await createDatabase());
  const outcomes = [];
  const typeorm = { type: 'postgres', url: database.url, entities: [Charge], ...config.typeorm };
  const root = moduleOf({
    imports: [
      TypeOrmModule.forRoot({ synchronize: !config.database, retryAttempts: 0, ...typeorm }),
      TypeOrmModule.forFeature(typeorm.entities, typeorm.name),
      config.module ??
        IdempotencyModule.forRoot({ onOutcome: (outcome) => outcomes.push(outcome), ...options }),
      ...imports,
    ],
    controllers,
    providers: [clientGuard, ...providers],
  });
  const app = await NestFactory.create(root, await adapterFor(platform, config.fastify), {
    logger,
    abortOnError: false,
    ...config.nest,
  });
  try {
    await config.setUp?.(app);
    await app.listen(0, '127.0.0.1');
  } catch (error) {
    await app.close();
    throw error;
  }
  const url = await app.getUrl();

  // The tests look through connections of their own, so they see only what is committed.
  const observer = new pg.Pool({
    connectionString: database.directUrl,
    max: 3,
    idleTimeoutMillis: 0,
  });
  observer.on('error', () => {});
  const sql = async (text, values) => (await observer.query(text, values)).rows;
  const count = async (from, values) =>
    (await sql(`SELECT count(*)::int FROM ${from}`, values))[0].count;
  let closing;
  return {
    app,
    url,
    database,
    outcomes,
    sql,
    count,
    dataSource: app.get(getDataSourceToken(typeorm.name)),
    idempotency: app.get(IdempotencyService),
    post: (path, request) => send(url + path, request),
    charges: () => count('charges'),
    records: () => count('idempotency_keys'),
    // A key counts once, however many connections hold it. The lock connection's own token is left out.
    locks: () =>
      count(`(SELECT DISTINCT classid, objid FROM pg_locks JOIN pg_stat_activity USING (pid)
              WHERE locktype = 'advisory' AND datname = current_database()
                AND (mode, application_name) <> ('ExclusiveLock', 'idempotency locks')) AS locks`),
    openTransactions: () =>
      count(`pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'
             AND application_name <> 'idempotency locks'`),
    async reset() {
      await sql('DELETE FROM charges');
      if (!options?.store) await sql('DELETE FROM idempotency_keys');
      outcomes.length = logs.length = 0;
    },
    close: () => (closing ??= app.close().then(() => observer.end())),
  };
}
