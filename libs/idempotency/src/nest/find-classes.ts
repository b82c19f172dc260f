import type { ModulesContainer } from '@nestjs/core';
import type { NamedClass } from '../core/codec/known-classes.js';

/** The parts of TypeORM's `EntityMetadata` in use here. */
interface Entity extends Pick<NamedClass, 'columns'> {
  target: unknown;
  allEmbeddeds: ({ type: unknown } & Pick<NamedClass, 'columns'>)[];
}

/** Resolves to a function that lists the app's entities and GraphQL object types. */
export async function classFinder(
  modules: ModulesContainer,
  dataSourceOption: unknown,
): Promise<() => NamedClass[]> {
  const usesGraphql = [...modules.values()].some(({ providers }) =>
    providers.has('GqlModuleOptions'),
  );
  const storage = usesGraphql ? (await import('@nestjs/graphql')).TypeMetadataStorage : undefined;
  return () =>
    [
      ...findEntities(modules, dataSourceOption)
        .flatMap(({ target, columns, allEmbeddeds }) => [
          { type: target, columns },
          ...allEmbeddeds,
        ])
        .flatMap(({ type, columns }) =>
          typeof type === 'function' ? { name: `entity:${type.name}`, type, columns } : [],
        ),
      ...[
        ...(storage?.getObjectTypesMetadata() ?? []),
        ...(storage?.getInterfacesMetadata() ?? []),
      ].map(({ name, target }) => ({ name: `type:${name}`, type: target })),
    ] as NamedClass[];
}

/** Those of all the app's data sources, whichever store holds the keys. */
function findEntities(modules: ModulesContainer, dataSourceOption: unknown): Entity[] {
  const providers = [...modules.values()].flatMap((module) => [...module.providers.values()]);
  return [dataSourceOption, ...providers.map(({ instance }): unknown => instance)].flatMap(
    // An own property, since a proxy that stands in for a request's provider may throw when read.
    (candidate) => {
      const found = Object.getOwnPropertyDescriptor(Object(candidate), 'entityMetadatas');
      return Array.isArray(found?.value) ? (found.value as Entity[]) : [];
    },
  );
}
