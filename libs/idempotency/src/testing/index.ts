export { MemoryStore } from './memory.store.js';
export { resetKeys } from './reset-keys.js';
export { checkIdempotency } from './check-idempotency.js';
export type { CheckOptions, CheckReport } from './check-idempotency.js';
export type { CheckName } from './checks.js';
export type { CheckedRequest } from './loopback.js';
export type { Race } from './trial.js';
export { storeContract, type StoreCheck, type StoreUnderTest } from './store-contract.js';
