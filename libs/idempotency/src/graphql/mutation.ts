import type { ExecutionContext } from '@nestjs/common';
import type { GraphQLResolveInfo } from 'graphql';
import { KEY_HEADER } from '../core/identity.js';
import { type Limits, limitsOf } from '../core/limits.js';
import type { IdempotentOptions, SharedOptions } from '../core/options.js';
import type { HttpRequest } from '../http/request/request.js';
import type { Route } from '../http/route.js';
import type { Handler } from '../transport/handler.js';

export interface Mutation {
  label: string;
  options: Route['options'];
  limits: Limits;
}

/** One field of one operation. */
export interface Call {
  args: Record<string, unknown>;
  info: GraphQLResolveInfo;
  /** Over a WebSocket this is whatever the app's `context` function put there, if anything. */
  request: Partial<HttpRequest>;
}

export function describeMutation(handler: Handler, defaults: SharedOptions): Mutation {
  // The module's fingerprint reads a route's body, so it would find all mutations alike.
  const merged: IdempotentOptions = { ...defaults, fingerprint: undefined, ...handler.options };
  const options = { key: KEY_HEADER, required: true, ...merged };
  const limits = limitsOf(options, options.consumer !== undefined);
  return { label: handler.label, options, limits };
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
