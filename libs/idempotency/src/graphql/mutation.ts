import type { ExecutionContext } from '@nestjs/common';
import type { GraphQLResolveInfo } from 'graphql';
import { type Limits, limitsOf } from '../core/limits.js';
import type { IdempotencyModuleOptions } from '../core/options.js';
import type { HttpRequest } from '../http/request/request.js';
import { Vary } from '../http/request/vary.js';
import { CUSTOM_FINGERPRINT, requestOptions, type Route } from '../http/route.js';
import type { Handler } from '../transport/handler.js';

export interface Mutation {
  label: string;
  options: Route['options'];
  limits: Limits;
  vary: Vary;
}

/** One field of one operation. */
export interface Call {
  args: Record<string, unknown>;
  info: GraphQLResolveInfo;
  /** Over a WebSocket this is whatever the app's `context` function put there, if anything. */
  request: Partial<HttpRequest>;
}

export function describeMutation(handler: Handler, defaults: IdempotencyModuleOptions): Mutation {
  // The module's fingerprint reads a route's body, so it would find all mutations alike.
  const options = requestOptions(handler, { ...defaults, fingerprint: undefined });
  const limits = limitsOf(options, options.consumer !== undefined);
  const covered = `${options.fingerprint ? CUSTOM_FINGERPRINT : 'arguments'}, aliases, host`;
  const vary = new Vary(options, handler.options!, covered);
  return { label: handler.label, options, limits, vary };
}

export function callOf(context: ExecutionContext): Call {
  const [, args, shared, info] =
    context.getArgs<[unknown, Call['args'], { req?: HttpRequest } | undefined, Call['info']]>();
  // Both of Nest's drivers add `req` to the context, whatever else the app puts there.
  return { args, info, request: shared?.req ?? {} };
}

export function isInBatch({ request: { body } }: Call): boolean {
  return Array.isArray(body) && body.length > 1;
}
