import { logError } from '../core/log.js';
import type { Consumer } from './consumer.js';
import { envelopeOf } from './envelope.js';
import type { DeadLetter } from './message.js';

/** Logs it and tells the app's hook. Resolves to false if the hook could not take it. */
export async function reportDeadLetter(
  { handler, options }: Consumer,
  { error, context, key }: DeadLetter,
): Promise<boolean> {
  const { pattern, position } = envelopeOf(Object(context.getArgByIndex(1)) as object);
  const which = JSON.stringify({ pattern, key, position });
  logError(`${handler.label} can never process the message ${which}`, error);
  try {
    await options.onDeadLetter?.(error, context);
    return true;
  } catch (failure) {
    logError('onDeadLetter failed, so the message is tried again', failure);
    return false;
  }
}
