import type { ExecutionContext } from '@nestjs/common';

/** What a transport says about one message, besides its payload. */
export interface Envelope {
  /** The subject, topic or pattern that it came by. */
  pattern?: string;
  /** Where to find it again, for the log. */
  position?: string;
  headers: [name: string, value: unknown][];
  /** The broker's own id. */
  id?(): unknown;
  /** The bytes behind the text that a key function can read. */
  undecoded?: Buffer[];
}

/** Why a message failed, in the terms of `onDeadLetter`. */
export interface DeadLetter {
  error: unknown;
  context: ExecutionContext;
  key?: string;
}
