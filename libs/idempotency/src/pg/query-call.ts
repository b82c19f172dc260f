import type { Requests } from '../postgres/session.js';

export type Callback = (error?: unknown, ...results: unknown[]) => void;

export interface QueryCall {
  query: unknown;
  values: unknown;
  text: string;
  callback?: Callback;
}

const NO_CALLBACK = { callback: { value: undefined, writable: true } };

/** The arguments of pg's `query()`, in any of its forms. */
export function parseCall(requests: Requests, [query, values, last]: unknown[]): QueryCall {
  const config = query as { text: string; submit?: unknown; callback?: Callback };
  if (config.submit) {
    const error = new Error(
      "A custom query, such as COPY, cannot join the request's transaction. Only a pg-cursor " +
        'or pg-query-stream can, on a client that was checked out in the request.',
    );
    throw requests.markRollbackOnly(error);
  }
  const given = typeof values === 'function' ? values : last;
  return {
    // A spread would miss the getters of its class.
    query: config.callback ? Object.create(config, NO_CALLBACK) : query,
    values: values === given ? undefined : values,
    text: typeof query === 'string' ? query : config.text,
    callback: (given as Callback | undefined) ?? config.callback,
  };
}

/** Gives the promise, or calls back as pg would. The callback keeps the caller's async context. */
export function settle<T>(result: Promise<T>, callback?: Callback): Promise<T> | undefined {
  if (!callback) return result;
  void result.then((value) => callback(null, value), callback);
  return undefined;
}
