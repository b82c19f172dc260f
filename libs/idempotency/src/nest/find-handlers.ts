import { RequestMethod, type Type } from '@nestjs/common';
import { MetadataScanner, type DiscoveryService } from '@nestjs/core';
import { isSafeMethod } from '../http/route.js';
import type { IdempotentOptions } from '../core/options.js';
import { cannotProtect, type Handler } from '../transport/handler.js';
import { IDEMPOTENT, metadata, NEST } from '../transport/metadata.js';

const scanner = new MetadataScanner();

const USE_RUN =
  'Nest runs no interceptors there. Call IdempotencyService.run() instead; ' +
  'in a BullMQ processor, run(jobKey(job), work).';

/** Every method of every controller and decorated resolver. Throws where the decorator would do nothing. */
export function findHandlers(discovery: DiscoveryService): Handler[] {
  assertNoDecoratedProvider(discovery);
  const controllers = controllersOf(discovery);
  return [...new Set([...controllers, ...resolversOf(discovery)])].flatMap((type) => {
    const methods = methodsOf(type, controllers.has(type));
    if (Reflect.hasOwnMetadata(IDEMPOTENT, type) && !methods.some(({ options }) => options)) {
      const why = controllers.has(type)
        ? 'it has no route that changes state and no message handler.'
        : 'it has no @Mutation().';
      throw cannotProtect(type.name, why);
    }
    return methods;
  });
}

/** Sees the classes behind factories and values only once they exist, so it is called twice. */
export function assertNoDecoratedProvider(discovery: DiscoveryService): void {
  const wired = new Set([...controllersOf(discovery), ...resolversOf(discovery)]);
  for (const { instance, metatype } of discovery.getProviders()) {
    const prototype = (instance ? Object.getPrototypeOf(instance) : metatype?.prototype) as
      object | null;
    const type = prototype?.constructor as Type | undefined;
    if (typeof type !== 'function' || wired.has(type)) continue;
    const label = decoratedPartOf(type);
    if (!label) continue;
    if (isResolver(type)) {
      throw cannotProtect(label, 'provide the resolver as a class, not by useFactory or useValue.');
    }
    const where = label === type.name ? 'a controller' : 'in a controller';
    throw cannotProtect(label, `it is not ${where}. ${USE_RUN}`);
  }
}

function controllersOf(discovery: DiscoveryService): Set<Type> {
  return new Set(discovery.getControllers().map((wrapper) => wrapper.metatype as Type));
}

/** Nest creates a provider's interceptors only if it is given as a class. */
function resolversOf(discovery: DiscoveryService): Type[] {
  return discovery
    .getProviders()
    .flatMap(({ metatype, inject }) => (metatype && !inject ? (metatype as Type) : []))
    .filter((type) => decoratedPartOf(type) && isResolver(type));
}

function methodNamesOf(type: Type): string[] {
  return scanner.getAllMethodNames(type.prototype as object);
}

/** The class's name if it is decorated, else the label of a decorated method, if there is one. */
function decoratedPartOf(type: Type): string | undefined {
  if (metadata(IDEMPOTENT, type)) return type.name;
  const name = methodNamesOf(type).find((name) => ownOptions(type, name));
  return name && `${type.name}.${name}`;
}

function ownOptions(type: Type, name: string): IdempotentOptions | undefined {
  const prototype = type.prototype as Record<string, object>;
  return metadata(IDEMPOTENT, prototype, name) ?? metadata(IDEMPOTENT, prototype[name]);
}

/** The GraphQL type whose field the method resolves. `@Resolver('Mutation')` names it for a class. */
function parentTypeOf(type: Type, name: string): string | undefined {
  const method = (type.prototype as Record<string, object>)[name];
  return metadata(NEST.resolverType, method) ?? metadata(NEST.resolverType, type);
}

function isResolver(type: Type): boolean {
  return methodNamesOf(type).some((name) => parentTypeOf(type, name));
}

function methodsOf(controller: Type, isController: boolean): Handler[] {
  const prototype = controller.prototype as Record<string, object>;
  const ofClass = metadata<IdempotentOptions>(IDEMPOTENT, controller);
  return methodNamesOf(controller).map((name) => {
    const method = prototype[name];
    const own = ownOptions(controller, name);
    const isMessageHandler = isController && Reflect.hasMetadata(NEST.patterns, method);
    const isMutation = parentTypeOf(controller, name) === 'Mutation';
    const label = `${controller.name}.${name}`;
    const verb = isController ? metadata<RequestMethod>(NEST.method, method) : undefined;
    const canChangeState =
      isMessageHandler || isMutation || (verb !== undefined && !isSafeMethod(RequestMethod[verb]));
    if (own && !canChangeState) {
      throw cannotProtect(label, isController ? whyNot(method, verb) : 'it is not a @Mutation().');
    }
    if (canChangeState && (own ?? ofClass) && metadata(NEST.sse, method)) {
      throw cannotProtect(label, whyNot(method, verb));
    }
    // A method that names its scope in either way overrides the class's, given in either way.
    const scope =
      own?.clientId || own?.consumer ? { clientId: undefined, consumer: undefined } : {};
    const options =
      canChangeState && (own ?? ofClass) ? { ...ofClass, ...scope, ...own } : undefined;
    return { controller, name, label, method, isMessageHandler, isMutation, options };
  });
}

function whyNot(method: object, verb: RequestMethod | undefined): string {
  if (metadata(NEST.sse, method)) return 'an @Sse() stream cannot be held back until the commit.';
  if (verb !== undefined) return `${RequestMethod[verb]} requests are never protected.`;
  return `it is not a route or a message handler, and ${USE_RUN}`;
}
