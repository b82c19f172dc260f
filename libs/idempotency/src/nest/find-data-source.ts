import type { ModulesContainer } from '@nestjs/core';
import type { DataSource } from 'typeorm';
import type { DataSourceLike } from '../core/options.js';

/** Finds it by the token that `@nestjs/typeorm` uses, without importing that or TypeORM. */
export function findDataSource(
  modules: ModulesContainer,
  option: string | DataSourceLike = 'default',
): DataSource {
  const dataSource = (typeof option === 'string' ? byName(modules, option) : option) as DataSource;
  const { type } = dataSource.options;
  if (type !== 'postgres') {
    throw new Error(`IdempotencyModule: "dataSource" must be a Postgres data source, not ${type}.`);
  }
  if (!dataSource.isInitialized) {
    throw new Error('IdempotencyModule: "dataSource" must be initialized before the app starts.');
  }
  return dataSource;
}

function byName(modules: ModulesContainer, name: string): unknown {
  const matches = (token: unknown): boolean =>
    name === 'default'
      ? typeof token === 'function' && token.name === 'DataSource'
      : token === `${name}DataSource`;
  for (const module of modules.values()) {
    for (const [token, { instance }] of module.providers) {
      if (matches(token) && 'createQueryRunner' in Object(instance)) return instance;
    }
  }
  throw new Error(
    `IdempotencyModule: there is no TypeORM data source named "${name}". ` +
      'Import TypeOrmModule.forRoot(), or set "dataSource", "pool" or "store".',
  );
}
