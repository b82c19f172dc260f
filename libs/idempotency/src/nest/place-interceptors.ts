import type { NestInterceptor } from '@nestjs/common';
import type { ApplicationConfig } from '@nestjs/core';
import type { Execution } from '../core/execution.js';
import { watched } from '../transport/handler-watch.js';
import { IdempotencyInterceptor, LastInterceptor } from './idempotency.interceptor.js';
import type { Handler } from '../transport/handler.js';
import { copyMetadata, declarerOf, metadata, NEST, WATCHED } from '../transport/metadata.js';

// The interceptor must be first among a handler's global, class and method interceptors. That makes
// an app's own transaction interceptor a savepoint, and keeps replays out of all the others. It
// leads only lists that have other members, since each link of a chain costs time.

export function leadGlobalInterceptors(config: ApplicationConfig, first: NestInterceptor): void {
  const registered = config.getGlobalInterceptors.bind(config);
  config.getGlobalInterceptors = () => {
    const others = registered();
    return others.length + config.getGlobalRequestInterceptors().length > 0
      ? [first, ...others]
      : others;
  };
}

/** Changes only the class, in a way that holds for every app that uses it and can be repeated. */
export function placeInterceptors(handler: Handler): void {
  const lead = (target: object, ...last: unknown[]): void => {
    const others = (metadata<unknown[]>(NEST.interceptors, target) ?? []).filter(
      (other) => other !== IdempotencyInterceptor && other !== LastInterceptor,
    );
    const list = others.length > 0 ? [IdempotencyInterceptor, ...others, ...last] : last;
    Reflect.defineMetadata(NEST.interceptors, list, target);
  };
  lead(handler.controller);
  keepCreated(handler.controller.prototype as object);
  handler.method = watch(handler);
  lead(handler.method, LastInterceptor);
}

/**
 * Nest creates only the interceptors that a class or its methods name. In a later app, a subclass
 * that overrides every route would name none, and so go unprotected.
 */
function keepCreated(prototype: object): void {
  const value = (): void => {};
  Reflect.defineMetadata(NEST.interceptors, [IdempotencyInterceptor, LastInterceptor], value);
  // In a class marked @Resolver('Mutation'), Nest would take it for a mutation.
  Reflect.defineMetadata(NEST.resolverType, 'none', value);
  Object.defineProperty(prototype, 'idempotencyInterceptors', {
    value,
    writable: true,
    configurable: true,
  });
}

function watch({ controller, name, method }: Handler): object {
  if (Reflect.hasMetadata(WATCHED, method)) return method;
  const isHandlerOf = ({ origin: { context } }: Execution): boolean => {
    const called = context?.getHandler();
    return called === wrapper || (!!called && metadata(WATCHED, called) === name);
  };
  const wrapper: object = copyMetadata(method, watched(method as () => unknown, isHandlerOf), name);
  Reflect.defineMetadata(WATCHED, name, wrapper);

  // Replaced where it is declared: the order of a class's own methods is the order of its routes.
  Object.defineProperty(declarerOf(controller, name), name, { value: wrapper });
  return wrapper;
}
