import type { Type } from '@nestjs/common';
import type { IdempotentOptions } from '../core/options.js';

export interface Handler {
  controller: Type;
  name: string;
  /** `Class.method` */
  label: string;
  method: object;
  isMessageHandler: boolean;
  isMutation: boolean;
  /** The class's and the method's, merged; absent if neither is decorated. */
  options?: IdempotentOptions;
}

export function cannotProtect(label: string, why: string): Error {
  return new Error(`@Idempotent() cannot protect ${label}: ${why}`);
}
