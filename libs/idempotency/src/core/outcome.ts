import type { ExecutionContext } from '@nestjs/common';
import { IdempotencyException } from './exception.js';

export type OutcomeType =
  /** The work ran and was committed. */
  | 'executed'
  /** The stored answer was returned at once. */
  | 'replayed'
  /** The stored answer was returned after waiting for the first request. */
  | 'waited'
  /** The key was still in flight, or its outcome is unknown. */
  | 'conflicted'
  /** The key belongs to a different request. */
  | 'mismatched'
  /** The key was claimed, and the work was rolled back or its commit is uncertain. */
  | 'failed'
  /** Turned away before any claim: a bad key or body, no client, no store. */
  | 'refused';

export interface Origin {
  source: 'http' | 'message' | 'graphql' | 'run' | 'resume' | 'settle';
  /** `Class.method`, `run`, or the name of the `@Resumable()` method that is being resumed. */
  operation: string;
  context?: ExecutionContext;
}

export interface Outcome extends Origin {
  type: OutcomeType;
  clientId?: string;
  key?: string;
  /** The status of the answer, for HTTP requests. */
  status?: number;
  /** Whether this execution stored a record. */
  stored: boolean;
  error?: unknown;
  /** For `mismatched`: when the key's answer was stored, or its first step began. */
  firstUsedAt?: Date;
  /** The whole time, waiting included. */
  durationMs: number;
  /** The time spent waiting for another request with the same key. */
  waitedMs: number;
}

export function refusalType(error: unknown): OutcomeType {
  if (!(error instanceof IdempotencyException)) return 'refused';
  if (error.code === 'idempotency_key_reused') return 'mismatched';
  return error.getStatus() === 409 ? 'conflicted' : 'refused';
}
