import { AsyncLocalStorage } from 'node:async_hooks';

interface Link {
  value: object;
  outer: Link | undefined;
}

// One storage for every kind of scope: before Node 24, each one taxes every promise in the process.
// It holds only what the running call chain entered, so two apps in one process do not meet.
const storage = new AsyncLocalStorage<Link | undefined>();

/** Code in this scope still knows its execution, but its writes are no part of it. */
export const DETACHED = {};

export function enterScope<T>(value: object, work: () => T): T {
  return storage.run({ value, outer: storage.getStore() }, work);
}

export function leaveScopes<T>(work: () => T): T {
  return storage.run(undefined, work);
}

/** Walks outward from the innermost scope until `pick` returns something other than undefined. */
export function nearestScope<T>(pick: (value: object) => T | undefined): T | undefined {
  for (let link = storage.getStore(); link; link = link.outer) {
    const picked = pick(link.value);
    if (picked !== undefined) return picked;
  }
  return undefined;
}
