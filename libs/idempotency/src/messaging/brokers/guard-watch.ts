import { type CanActivate, Catch, HttpException, type Type } from '@nestjs/common';
import { nearestScope } from '../../core/scope.js';
import type { Handler } from '../../transport/handler.js';
import { metadata } from '../../transport/metadata.js';
import { isRpcRefusal } from '../envelope.js';
import { attemptsByContext } from './attempt.js';

/** A 4xx that means "later", as a rate limiter's does. */
const TRY_AGAIN = [408, 425, 429];

const lastGuard: CanActivate = {
  canActivate(context) {
    const attempt = attemptsByContext.get(context.getArgByIndex(1));
    if (attempt) attempt.hasPassedGuards = true;
    return true;
  },
};

/** Nest picks a filter by `instanceof`. So this sees every error, and leaves it to the app's filters. */
const anyError = {
  [Symbol.hasInstance](error: unknown): false {
    const attempt = nearestScope((scope) => attemptsByContext.get(scope));
    if (!attempt || attempt.hasPassedGuards) return false;
    const { rejection } = attempt;
    attempt.guardFailure = { error, isRefusal: rejection ? !rejection.requeue : isRefusal(error) };
    return false;
  },
};

@Catch(anyError as unknown as Type)
class FirstFilter {
  catch(): void {}
}
const firstFilter = new FirstFilter();

/** Records how a handler's guards end. No interceptor sees that, and a filter can disguise it. */
export function watchGuards({ method }: Handler): void {
  // Nest runs guards from the first, and tries filters from the last.
  append('__guards__', lastGuard, method);
  append('__exceptionFilters__', firstFilter, method);
}

function append(key: string, enhancer: object, method: object): void {
  const others = (metadata<unknown[]>(key, method) ?? []).filter((other) => other !== enhancer);
  Reflect.defineMetadata(key, [...others, enhancer], method);
}

/** Nest turns a guard's `false` into an `RpcException`. */
function isRefusal(error: unknown): boolean {
  if (!(error instanceof HttpException)) return isRpcRefusal(error);
  const status = error.getStatus();
  return status >= 400 && status < 500 && !TRY_AGAIN.includes(status);
}
