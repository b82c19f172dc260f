import { AsyncResource } from 'node:async_hooks';
import type { EventEmitter } from 'node:events';
import type { DataSource } from 'typeorm';
import { contained, logError } from '../core/log.js';
import { leaveScopes } from '../core/scope.js';
import type { Requests } from '../postgres/session.js';

// The library has no extension point, but its files call each other through their exports.
interface Common {
  getDataSourceByName: (name: string) => DataSource | undefined;
  getEntityManagerByDataSourceName: (context: unknown, name: string) => unknown;
  getHookInContext: (context: unknown) => EventEmitter;
}
interface Hooks {
  runInNewHookContext: (context: unknown, work: () => unknown) => Promise<unknown>;
}

/** Where `addTransactionalDataSource()` leaves the name. */
const MARKER = '@transactional/data-source';

const joined = new WeakMap<DataSource, Requests>();
let isPatched = false;

/**
 * Makes a call that leaves an open `@Transactional()` mean `outsideTransaction()`, and holds the
 * library's hooks back until the real outcome. Loads nothing unless the app uses the library.
 */
export async function joinTypeormTransactional(
  dataSource: DataSource,
  requests: Requests,
): Promise<void> {
  const name = Reflect.get(dataSource, MARKER) as string | undefined;
  if (name === undefined) return;
  try {
    const [common, hooks] = [await load<Common>('common'), await load<Hooks>('hooks')];
    if (common.getDataSourceByName(name) !== dataSource || !hooks.runInNewHookContext) {
      throw new Error('The app runs another copy or version of it.');
    }
    joined.set(dataSource, requests);
    if (!isPatched) patch(common, hooks);
    isPatched = true;
  } catch (error) {
    logError(
      'typeorm-transactional cannot be reached, so its hooks will fire before the commit and its ' +
        'REQUIRES_NEW will be a savepoint. Use version 0.5, and leave it out of your bundle',
      error,
    );
  }
}

/** The path is computed, so that no bundler looks for a package that the app may not have. */
async function load<T>(folder: string): Promise<T> {
  const path = ['typeorm-transactional', 'dist', folder, 'index.js'].join('/');
  const loaded = (await import(/* webpackIgnore: true */ path)) as T & { default?: T };
  return loaded.default ?? loaded;
}

function patch(common: Common, hooks: Hooks): void {
  const { getEntityManagerByDataSourceName, getDataSourceByName, getHookInContext } = common;
  const { runInNewHookContext } = hooks;

  // @Transactional() looks up its open transaction, and in the same tick acts on its propagation.
  let lastName = '';
  let wasOpen = false;
  common.getEntityManagerByDataSourceName = (context, name) => {
    const manager = getEntityManagerByDataSourceName(context, name);
    [lastName, wasOpen] = [name, !!manager];
    return manager;
  };

  hooks.runInNewHookContext = (context, work) => {
    const requests = joined.get(getDataSourceByName(lastName)!);
    if (!requests?.current) return runInNewHookContext(context, work);
    const run = (): Promise<unknown> =>
      runInNewHookContext(context, async () => {
        const hook = getHookInContext(context);
        const result = await work();
        holdBack(hook, requests);
        return result;
      });
    return wasOpen ? requests.outside(run) : run();
  };
}

/** Takes the listeners away before the library tells them of a commit that is only a release. */
function holdBack(hook: EventEmitter, requests: Requests): void {
  if (!requests.current || hook.eventNames().length === 0) return;
  const [commit, rollback, end] = ['commit', 'rollback', 'end'].map(
    (event) => hook.listeners(event) as ((error?: Error) => unknown)[],
  );
  hook.removeAllListeners();
  requests.onEnd(
    AsyncResource.bind((committed: boolean) => {
      const error = committed ? undefined : new Error('The enclosing request was rolled back.');
      for (const listener of [...(committed ? commit : rollback), ...end]) {
        void leaveScopes(() => contained('A transaction hook', () => listener(error)));
      }
    }),
  );
}
