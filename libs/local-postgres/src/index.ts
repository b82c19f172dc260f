export { freePort } from './free-port.js';
export { LocalPostgres, type LocalPostgresOptions } from './local-postgres.js';
export { queryOnce } from './query-once.js';
export { ServerProcess } from './server-process.js';
export { serverUser, temporaryFolder } from './server-user.js';
