// The compiler checks here that `Stored<T>` says what the table of results in steps.md says.
import type { Stored } from 'nestjs-idempotency-keys';

type Same<A, B> = [A, B] extends [B, A] ? true : false;

interface Kept {
  at: Date;
  total: bigint;
  bytes: Buffer;
  lines: Map<string, Set<number>>;
  pair: [string, number | null];
  note?: string;
  extra: unknown;
}

export const checks: [
  Same<Stored<Kept>, Kept>,
  Same<Stored<{ link: URL }[]>, { link: string }[]>,
  Same<Stored<{ id: number; describe(): string }>, { id: number }>,
  Same<Stored<void>, void>,
] = [true, true, true, true];
