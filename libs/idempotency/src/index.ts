export { IdempotencyModule } from './nest/idempotency.module.js';
export { Idempotent } from './nest/idempotent.decorator.js';
export { Resumable } from './nest/resumable.decorator.js';
export { IdempotencyService } from './nest/idempotency.service.js';
export type { KeyAddress, KeyStatus, RunRequest, RunResult } from './nest/idempotency.service.js';
export type { StepOptions } from './core/execution.js';
export type { Settlement } from './core/take-over.js';
export type { Stored } from './core/codec/stored.js';
export { IdempotencyException } from './core/exception.js';
export type { IdempotencyErrorCode } from './core/exception.js';
export type {
  Failure,
  IdempotencyModuleAsyncOptions,
  IdempotencyModuleOptions,
  IdempotencyOptionsFactory,
  IdempotentOptions,
} from './core/options.js';
export {
  CreateIdempotencyKeys1798675200000,
  CreateIdempotencySteps1798761600000,
  idempotencyTablesSql,
  IndexIdempotencySteps1798848000000,
} from './postgres/tables/migration.js';
export { webhook } from './http/webhook.js';
export { jobKey } from './messaging/job-key.js';
export type { ClientId, Key } from './core/identity.js';
export type { Outcome, OutcomeType } from './core/outcome.js';
export type {
  Answer,
  Claim,
  ClaimRequest,
  ClaimResult,
  FoundKey,
  IdempotencyStore,
  IsolationLevel,
  NewRecord,
  RecordId,
  StoredRecord,
  UnfinishedPage,
} from './core/store.js';
export type { EncryptionOptions } from './core/sealing.js';
export type { UnfinishedOperation, UnfinishedQuery, UnfinishedStep } from './core/unfinished.js';
