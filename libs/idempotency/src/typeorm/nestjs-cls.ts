import type { DataSource } from 'typeorm';
import type { Requests } from '../postgres/session.js';

/** The public face of the class of that name in `@nestjs-cls/transactional`. */
interface TransactionHost {
  tx: unknown;
  withTransaction: (...args: unknown[]) => Promise<unknown>;
  withoutTransaction: (work: unknown) => Promise<unknown>;
}

const APART: unknown[] = ['REQUIRES_NEW', 'NOT_SUPPORTED', 'NEVER'];

/** Makes a wish for a transaction of its own, or for none, mean `outsideTransaction()`. */
export function joinNestjsCls(
  dataSource: DataSource,
  requests: Requests,
  providers: unknown[],
): void {
  for (const host of new Set(providers.filter(isTransactionHost))) {
    if (host.tx !== dataSource.manager) continue;
    const { withTransaction, withoutTransaction } = host;
    // SUPPORTS calls withoutTransaction() too, though it is content with the request's transaction.
    const unpatched: unknown = Object.create(host, {
      withoutTransaction: { value: withoutTransaction },
    });
    host.withTransaction = (...args) => {
      const work = (): Promise<unknown> => withTransaction.apply(unpatched, args);
      return APART.includes(args[0]) ? requests.outside(work) : work();
    };
    host.withoutTransaction = (work) => requests.outside(() => withoutTransaction.call(host, work));
  }
}

/** Goes by the class, since reading a property of an unknown provider can trip a proxy. */
function isTransactionHost(provider: unknown): provider is TransactionHost {
  const prototype = Object.getPrototypeOf(provider ?? {}) as object | null;
  return prototype?.constructor?.name === 'TransactionHost' && 'withoutTransaction' in prototype;
}
