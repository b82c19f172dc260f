export { idempotentFetch } from './idempotent-fetch.js';
export type { IdempotentRequestInit } from './options.js';
export { contentKey } from './key.js';
export { UnsettledError } from './unsettled.error.js';
export type { UnsettledReason } from './unsettled.error.js';
