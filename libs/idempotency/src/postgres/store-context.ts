import type { Pool } from './connection/pool.js';
import type { ServerInfo } from './connection/server-info.js';
import type { LockManager } from './locks/lock-manager.js';

/** What all the requests of one store share. */
export interface StoreContext {
  pool: Pool;
  locks: LockManager;
  serverInfo: ServerInfo;
}
