import { Logger } from '@nestjs/common';
import { messageOf } from './exception.js';

export const logger = new Logger('Idempotency');

/** Logs the message alone, quoted: error objects carry query parameters, and so users' data. */
export function logError(what: string, error: unknown): void {
  logger.error(`${what}: ${JSON.stringify(messageOf(error))}`);
}

/** Runs the app's code where its failure must not affect the request. */
export async function contained(what: string, callback: () => unknown): Promise<void> {
  try {
    await callback();
  } catch (error) {
    logError(`${what} failed`, error);
  }
}
