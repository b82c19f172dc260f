import { nearestScope } from '../core/scope.js';
import type { Requests } from '../postgres/session.js';
import { TransactionCall } from './transaction-call.js';

/** The longest that a timer can wait. `timeoutMs` ends the request first. */
const FOREVER_MS = 2 ** 31 - 1;

type Load = (request: unknown) => Promise<unknown>;

/** Prisma's private `DataLoader`, which runs a tick's queries in the context of the first. */
declare class Loader {
  constructor(options: Loader['options']);
  options: { singleLoader: Load; batchLoader: Load };
  request(request: { transaction?: { kind: string } }): Promise<unknown>;
  dispatchBatches(): void;
}

export interface PrismaClient {
  /** The client itself, behind its proxy and its extensions. */
  _originalClient: PrismaClient;
  _engineConfig?: { adapter?: { externalPool?: unknown; config?: unknown } };
  _requestHandler?: { dataloader?: Loader };
  $queryRawUnsafe(sql: string): Promise<unknown[]>;
  $transaction(this: PrismaClient, work: unknown, options?: object): Promise<unknown>;
}

export function joinPrisma(client: PrismaClient, requests: Requests): void {
  keepBatchesApart(client._requestHandler?.dataloader, requests);
  const { $transaction } = client as { $transaction: PrismaClient['$transaction'] };
  client.$transaction = function (work, options) {
    // On the pool, it would not have had to wait for the request's other transactions.
    if (requests.current) options = { ...options, maxWait: FOREVER_MS };
    return TransactionCall.run(requests, () => $transaction.call(this, work, options));
  };
}

/** Gives each scope of a request a loader of its own. */
function keepBatchesApart(shared: Loader | undefined, requests: Requests): void {
  if (!shared?.dispatchBatches || !shared.options?.singleLoader || !shared.options.batchLoader) {
    throw new Error(
      'IdempotencyModule: this version of Prisma batches queries in a way that could mix requests. Use Prisma 7.',
    );
  }
  const { singleLoader, batchLoader } = shared.options;
  // One query, such as a nested create, can begin a transaction by itself.
  const options: Loader['options'] = {
    ...shared.options,
    singleLoader: (query) => requests.scope('save', () => singleLoader(query)),
    batchLoader: (queries) => requests.scope('callback', () => batchLoader(queries)),
  };
  const loaders = new WeakMap<object, Loader>();
  const requestShared = shared.request.bind(shared);

  shared.request = (query) => {
    if (!requests.current) return requestShared(query);
    const scope = nearestScope((innermost) => innermost)!;
    let own = loaders.get(scope);
    if (!own) loaders.set(scope, (own = new (shared.constructor as typeof Loader)(options)));
    // By the next tick, nothing would show that a mutex has woken this request. Only the queries of
    // `$transaction([…])` wait for it, since they must not be parted.
    if (query.transaction?.kind !== 'batch') queueMicrotask(() => own.dispatchBatches());
    return own.request(query);
  };
}

/** The Prisma clients on the pool that are providers, or properties of one. */
export function findPrismaClients(providers: unknown[], pool: unknown): PrismaClient[] {
  return providers.flatMap((provider) => {
    try {
      const properties = Object.values(Object.getOwnPropertyDescriptors(provider));
      return [provider, ...properties.map(({ value }): unknown => value)].flatMap((candidate) => {
        const client = (candidate as Partial<PrismaClient> | undefined)?._originalClient;
        const adapter = client?._engineConfig?.adapter;
        // Prisma takes the pool of another copy of pg for settings.
        return (adapter?.externalPool ?? adapter?.config) === pool ? client! : [];
      });
    } catch {
      // There is no instance, or a proxy that stands in for a request's provider throws when read.
      return [];
    }
  });
}
