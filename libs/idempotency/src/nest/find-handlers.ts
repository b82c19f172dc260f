import { RequestMethod, type Type } from '@nestjs/common';
import { MetadataScanner, type ModulesContainer } from '@nestjs/core';
import { isSafeMethod } from '../http/route.js';
import type { IdempotentOptions } from '../core/options.js';
import { cannotProtect, type Handler } from '../transport/handler.js';
import { IDEMPOTENT, metadata, NEST } from '../transport/metadata.js';

const scanner = new MetadataScanner();

function methodsOf(controller: Type): Handler[] {
  const prototype = controller.prototype as Record<string, object>;
  const ofClass = metadata<IdempotentOptions>(IDEMPOTENT, controller);
  return scanner.getAllMethodNames(prototype).map((name) => {
    const method = prototype[name];
    const own = metadata<IdempotentOptions>(IDEMPOTENT, prototype, name);
    const isMessageHandler = Reflect.hasMetadata(NEST.patterns, method);
    const label = `${controller.name}.${name}`;
    const verb = metadata<RequestMethod>(NEST.method, method);
    const canChangeState =
      isMessageHandler || (verb !== undefined && !isSafeMethod(RequestMethod[verb]));
    if (own && !canChangeState) throw cannotProtect(label, whyNot(method, verb));
    if (canChangeState && (own ?? ofClass) && metadata(NEST.sse, method)) {
      throw cannotProtect(label, whyNot(method, verb));
    }
    // A method that names its scope in either way overrides the class's, given in either way.
    const scope =
      own?.clientId || own?.consumer ? { clientId: undefined, consumer: undefined } : {};
    const options =
      canChangeState && (own ?? ofClass) ? { ...ofClass, ...scope, ...own } : undefined;
    return { controller, name, label, method, isMessageHandler, options };
  });
}

const USE_RUN =
  'Nest runs no interceptors there. Call IdempotencyService.run() instead; ' +
  'in a BullMQ processor, run(jobKey(job), work).';

function whyNot(method: object, verb: RequestMethod | undefined): string {
  if (metadata(NEST.sse, method)) return 'an @Sse() stream cannot be held back until the commit.';
  if (verb !== undefined) return `${RequestMethod[verb]} requests are never protected.`;
  return `it is not a route or a message handler, and ${USE_RUN}`;
}

function controllersOf(modules: ModulesContainer): Set<Type> {
  const wrappers = [...modules.values()].flatMap((module) => [...module.controllers.values()]);
  return new Set(wrappers.map((wrapper) => wrapper.metatype as Type));
}

/** Every method of every controller. Throws where the decorator would do nothing. */
export function findHandlers(modules: ModulesContainer): Handler[] {
  assertNoDecoratedProvider(modules);
  return [...controllersOf(modules)].flatMap((controller) => {
    const methods = methodsOf(controller);
    if (Reflect.hasOwnMetadata(IDEMPOTENT, controller) && !methods.some(({ options }) => options)) {
      throw cannotProtect(
        controller.name,
        'it has no route that changes state and no message handler.',
      );
    }
    return methods;
  });
}

/** Sees the classes behind factories and values only once they exist, so it is called twice. */
export function assertNoDecoratedProvider(modules: ModulesContainer): void {
  const controllers = controllersOf(modules);
  for (const module of modules.values()) {
    for (const { instance, metatype } of module.providers.values()) {
      const prototype = (instance ? Object.getPrototypeOf(instance) : metatype?.prototype) as
        object | null;
      const type = prototype?.constructor as Type | undefined;
      if (!prototype || typeof type !== 'function' || controllers.has(type)) continue;
      if (metadata(IDEMPOTENT, type))
        throw cannotProtect(type.name, `it is not a controller. ${USE_RUN}`);
      const name = scanner
        .getAllMethodNames(prototype)
        .find((name) => metadata(IDEMPOTENT, prototype, name));
      if (name)
        throw cannotProtect(`${type.name}.${name}`, `it is not in a controller. ${USE_RUN}`);
    }
  }
}
