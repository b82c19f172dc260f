import { ApolloDriver } from '@nestjs/apollo';
import { GraphQLISODateTime, GraphQLModule } from '@nestjs/graphql';
import { MercuriusDriver } from '@nestjs/mercurius';
import DataLoader from 'dataloader';
import { In } from 'typeorm';
import { Invoice } from '../format/invoice.entity.js';
import { startApp } from '../support/app.js';
import { Charge } from '../support/charge.entity.js';
import { Receipt, Row, scalars, shop, typeDefs } from './shop.js';

const DRIVERS = {
  Apollo: { driver: ApolloDriver, allowBatchedHttpRequests: true },
  Mercurius: { driver: MercuriusDriver, allowBatchedQueries: true },
};

const resolvers = {
  ...scalars,
  DateTime: GraphQLISODateTime,
  Attempt: {
    __resolveType: (value) =>
      value instanceof Receipt || value instanceof Row ? 'Receipt' : 'Decline',
  },
};

/** `route` goes to `shop()`, `graphql` to the driver, and the rest to `startApp()`. */
export async function startServer({ driver = 'Apollo', style, route, graphql, ...config } = {}) {
  const { script, resolver } = shop(route);
  const loadCharges = async (ids) => {
    const rows = await t.dataSource.manager.findBy(Charge, { id: In(ids) });
    return ids.map((id) => rows.find((row) => row.id === id));
  };
  const t = await startApp({
    typeorm: { entities: [Charge, Invoice] },
    ...config,
    platform: driver === 'Mercurius' ? 'fastify' : 'express',
    providers: [config.provide?.(resolver) ?? resolver, ...(config.providers ?? [])],
    imports: [
      GraphQLModule.forRoot({
        ...DRIVERS[driver],
        ...(style === 'code first' ? { autoSchemaFile: true } : { typeDefs, resolvers }),
        context: () => ({ charges: new DataLoader(loadCharges) }),
        ...graphql,
      }),
    ],
  });
  /** Sends the fields as one mutation, with no header unless it is given a `key`. */
  const mutate = async (fields, { variables, key = null, ...request } = {}) => {
    const query = fields.startsWith('mutation') ? fields : `mutation { ${fields} }`;
    return (await t.post('/graphql', { body: { query, variables }, key, ...request })).json;
  };
  return { ...t, script, mutate };
}

/** One server for the enclosing `describe`, emptied before each test. */
export function useServer(config) {
  const t = {};
  beforeAll(async () => void Object.assign(t, await startServer(config)));
  beforeEach(
    () => (Object.assign(t.script, { calls: 0, run: undefined, instead: undefined }), t.reset()),
  );
  afterAll(() => t.close?.());
  return t;
}

export const codesOf = ({ errors = [] }) => errors.map((error) => error.extensions?.code);
