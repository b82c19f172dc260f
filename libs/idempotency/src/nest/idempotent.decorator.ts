import { UseInterceptors } from '@nestjs/common';
import { IdempotencyInterceptor, LastInterceptor } from './idempotency.interceptor.js';
import type { IdempotentOptions } from '../core/options.js';
import { IDEMPOTENT } from '../transport/metadata.js';
import { validDecoratorOptions } from './validate-options.js';

/**
 * Makes retries of a route or a message handler safe. On a controller it covers every POST, PUT,
 * PATCH and DELETE route and every message handler; a method's own options override the class's.
 */
export function Idempotent(options: IdempotentOptions = {}): ClassDecorator & MethodDecorator {
  return (target: object, method?: string | symbol, descriptor?: PropertyDescriptor): void => {
    const owner = (typeof target === 'function' ? target : target.constructor) as new () => object;
    const where = `@Idempotent() on ${owner.name}${method ? `.${String(method)}` : ''}`;
    if (method && (owner === target || typeof method === 'symbol')) {
      throw new Error(`${where}: Nest runs no interceptors on a static or symbol-named method.`);
    }
    const valid = validDecoratorOptions(where, options);
    // This makes Nest create the interceptors. The module gives them their places at start-up.
    const nameInterceptors = UseInterceptors(IdempotencyInterceptor, LastInterceptor);
    Reflect.defineMetadata(IDEMPOTENT, valid, target, method!);
    nameInterceptors(owner);
    if (!descriptor?.value) return;
    // A mixin copies the function to another class, and its route with it.
    Reflect.defineMetadata(IDEMPOTENT, valid, descriptor.value as object);
    nameInterceptors(target, method!, descriptor);
  };
}
