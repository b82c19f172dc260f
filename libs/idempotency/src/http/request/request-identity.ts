import { isNativeError } from 'node:util/types';
import type { ExecutionContext } from '@nestjs/common';
import {
  clientScope,
  consumerScope,
  invalidKey,
  isAbsent,
  keyText,
  noClient,
} from '../../core/identity.js';
import type { FromContext } from '../../core/options.js';
import type { Identity } from '../../core/execute.js';
import { fingerprintOf } from '../../core/fingerprint.js';
import { IdempotencyException } from '../../core/exception.js';
import { readKeyHeader } from './key-header.js';
import { withLongNumbers } from './long-numbers.js';
import { requestFingerprint } from './request-fingerprint.js';
import { type HttpRequest, rawRequest } from './request.js';
import { CUSTOM_FINGERPRINT, type Route } from '../route.js';

const PRINTABLE_ASCII = /^[\x20-\x7e]+$/;

export const NO_KEY: Identity = { id: undefined, fingerprint: Buffer.alloc(0) };

/** The request's key, whose key it is, and what a retry must match. */
export async function identifyRequest(
  { options, vary }: Route,
  context: ExecutionContext,
): Promise<Identity> {
  const request = context.getArgByIndex<HttpRequest>(0);
  const { key: source } = options;
  const sent =
    typeof source === 'string'
      ? readKeyHeader(rawRequest(request).rawHeaders, source)
      : await source(context);
  if (isAbsent(sent) && !options.required) return NO_KEY;
  if (isAbsent(sent) && typeof source === 'string') {
    throw new IdempotencyException('idempotency_key_missing', `The ${source} header is required.`);
  }
  const key = keyText(sent);
  if (!PRINTABLE_ASCII.test(key)) throw invalidKey('must be printable ASCII');
  const scope = scopeOf(options, context);
  const id = { clientId: typeof scope === 'string' ? scope : await scope, key };

  if (options.fingerprint) {
    const fingerprint = fingerprintOf('http', await options.fingerprint(context));
    return { id, fingerprint, covers: CUSTOM_FINGERPRINT, ...vary?.compare(fingerprint, request) };
  }
  const hashing = requestFingerprint(request);
  const plain = hashing instanceof Promise ? await hashing : hashing;
  const body = withLongNumbers(request);
  return { id, ...vary!.compare(plain, request, body === undefined ? undefined : { body }) };
}

export function scopeOf(
  { clientId, consumer }: Route['options'],
  context: ExecutionContext,
): string | Promise<string> {
  if (consumer !== undefined) return consumerScope(consumer);
  if (typeof clientId === 'function') return ask(clientId, context).then(clientScope);
  return clientScope(clientId ?? userId(context.switchToHttp().getRequest()));
}

/** A TypeError is what `user.id` throws on a route that lacks its guard. Other errors are the app's. */
async function ask(clientId: FromContext<unknown>, context: ExecutionContext): Promise<unknown> {
  try {
    return await clientId(context);
  } catch (error) {
    if (!isNativeError(error) || error.name !== 'TypeError') throw error;
    const reason =
      `No client identity: the "clientId" function threw ${String(error)}. Does this route have ` +
      'its guard? If it has no signed-in user, set "consumer" on its @Idempotent().';
    throw new IdempotencyException('idempotency_client_missing', reason, error);
  }
}

function userId({ user }: HttpRequest): unknown {
  const id = user?.id ?? user?.sub;
  if (!isAbsent(id)) return id;
  if (!user) throw noClient('no guard has set request.user');
  const members = typeof user === 'object' ? Object.keys(user).join(', ') : '';
  throw noClient(`request.user has neither id nor sub${members && `, only ${members}`}`);
}
