import { RequestMethod } from '@nestjs/common';
import { type Limits, limitsOf } from '../core/limits.js';
import { KEY_HEADER } from '../core/identity.js';
import type { IdempotentOptions, SharedOptions } from '../core/options.js';
import type { Handler } from '../transport/handler.js';
import { metadata, NEST } from '../transport/metadata.js';

/** Nest's codes for `@Res()` and `@Next()`. */
const RESPONSE_PARAMETER = /^[12]:/;

export interface Route {
  label: string;
  options: IdempotentOptions & Required<Pick<IdempotentOptions, 'key' | 'required'>>;
  limits: Limits;
  successStatus: number;
  takesResponse: boolean;
  /** It takes the response without `passthrough`, so Nest sends nothing for it. */
  answersItself: boolean;
  /** Names from `@Header()`. Nest sets those before any interceptor, yet they are the route's. */
  declaredHeaders: string[];
}

export function isSafeMethod(method: string): boolean {
  return method === 'GET' || method === 'HEAD' || method === 'OPTIONS';
}

export function describeRoute(handler: Handler, defaults: SharedOptions): Route {
  const { controller, name, label, method } = handler;
  const merged: IdempotentOptions = { ...defaults, ...handler.options };
  const options = { key: KEY_HEADER, required: true, ...merged };
  const parameters = Object.keys(metadata<object>(NEST.routeArguments, controller, name) ?? {});
  const takesResponse = parameters.some((parameter) => RESPONSE_PARAMETER.test(parameter));
  const headers = metadata<{ name: string }[]>(NEST.headers, method) ?? [];
  const isPost = metadata(NEST.method, method) === RequestMethod.POST;
  return {
    label,
    options,
    limits: limitsOf(options, options.consumer !== undefined),
    successStatus: metadata(NEST.httpCode, method) ?? (isPost ? 201 : 200),
    takesResponse,
    answersItself: takesResponse && !metadata(NEST.passthrough, controller, name),
    declaredHeaders: headers.map((header) => header.name.toLowerCase()),
  };
}
