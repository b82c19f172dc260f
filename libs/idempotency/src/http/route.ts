import { RequestMethod } from '@nestjs/common';
import { type Limits, limitsOf } from '../core/limits.js';
import { KEY_HEADER } from '../core/identity.js';
import type { IdempotencyModuleOptions, IdempotentOptions } from '../core/options.js';
import { cannotProtect, type Handler } from '../transport/handler.js';
import { metadata, NEST } from '../transport/metadata.js';
import { Vary } from './request/vary.js';
import { isWebhook } from './webhook.js';

/** Nest's codes for `@Res()` and `@Next()`. */
const RESPONSE_PARAMETER = /^[12]:/;

const DEFAULT_FINGERPRINT = 'method, host, path, query, body, files';
export const CUSTOM_FINGERPRINT = 'the result of "fingerprint"';

export interface Route {
  label: string;
  options: IdempotentOptions & Required<Pick<IdempotentOptions, 'key' | 'required'>>;
  limits: Limits;
  /** Absent where a `fingerprint` function decides alone. */
  vary?: Vary;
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

/** The options of a route or a mutation: the decorator's, over the module's. */
export function requestOptions(
  { label, options: own }: Handler,
  defaults: IdempotencyModuleOptions,
): Route['options'] {
  const options = { key: KEY_HEADER, required: true, ...defaults, ...own };
  if (options.consumer === undefined || isWebhook(options) || options.encryption !== undefined) {
    return options;
  }
  throw cannotProtect(
    label,
    'with "consumer" its requests may hold passwords, which can be guessed from their stored ' +
      'hash. Give IdempotencyModule "encryption: { keys }", or "encryption: false" to accept that.',
  );
}

export function describeRoute(handler: Handler, defaults: IdempotencyModuleOptions): Route {
  const { controller, name, label, method } = handler;
  const options = requestOptions(handler, defaults);
  const covered = options.fingerprint ? CUSTOM_FINGERPRINT : DEFAULT_FINGERPRINT;
  const hasVary = !options.fingerprint || options.vary;
  const parameters = Object.keys(metadata<object>(NEST.routeArguments, controller, name) ?? {});
  const takesResponse = parameters.some((parameter) => RESPONSE_PARAMETER.test(parameter));
  const headers = metadata<{ name: string }[]>(NEST.headers, method) ?? [];
  const isPost = metadata(NEST.method, method) === RequestMethod.POST;
  return {
    label,
    options,
    limits: limitsOf(options, options.consumer !== undefined),
    vary: hasVary ? new Vary(options, handler.options!, covered) : undefined,
    successStatus: metadata(NEST.httpCode, method) ?? (isPost ? 201 : 200),
    takesResponse,
    answersItself: takesResponse && !metadata(NEST.passthrough, controller, name),
    declaredHeaders: headers.map((header) => header.name.toLowerCase()),
  };
}
