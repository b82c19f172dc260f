import type { ModulesContainer } from '@nestjs/core';
import type { EntityClass } from '../graphql/known-classes.js';

/** The entities of all the app's TypeORM data sources, whichever store holds the keys. */
export function findEntities(modules: ModulesContainer, dataSourceOption: unknown): EntityClass[] {
  const providers = [...modules.values()].flatMap((module) => [...module.providers.values()]);
  return [dataSourceOption, ...providers.map(({ instance }): unknown => instance)].flatMap(
    // An own property, since a proxy that stands in for a request's provider may throw when read.
    (candidate) => {
      const found = Object.getOwnPropertyDescriptor(Object(candidate), 'entityMetadatas');
      return Array.isArray(found?.value) ? (found.value as EntityClass[]) : [];
    },
  );
}
