/** Metadata keys. Nest's are spelled out, because the path they are exported from has moved. */
export const NEST = {
  method: 'method',
  sse: '__sse__',
  httpCode: '__httpCode__',
  headers: '__headers__',
  interceptors: '__interceptors__',
  routeArguments: '__routeArguments__',
  passthrough: '__responsePassthrough__',
  patterns: 'microservices:pattern',
  extras: 'microservices:pattern_extras',
  handlerType: 'microservices:handler_type',
  transport: 'microservices:transport',
  resolverType: 'graphql:resolver_type',
} as const;

/** On a class, or on a method: both its function and its name, where no other decorator can lose it. */
export const IDEMPOTENT = 'idempotency:options';

/** On a prototype and a method's name: the name that its operations are stored under. */
export const RESUMABLE = 'idempotency:resumable';

/** On a watched method: its name. Wrappers that copy metadata carry it along. */
export const WATCHED = 'idempotency:watched';

export function metadata<T>(key: string, target: object, member?: string): T | undefined {
  return Reflect.getMetadata(key, target, member!) as T | undefined;
}

/** Lets a wrapper stand in for a method. Nest finds the parameter types by the function's name. */
export function copyMetadata(method: object, wrapper: object, name: string): object {
  for (const key of Reflect.getMetadataKeys(method)) {
    Reflect.defineMetadata(key, Reflect.getMetadata(key, method), wrapper);
  }
  return Object.defineProperty(wrapper, 'name', { value: name });
}

/** The prototype that declares a method, which a controller may have inherited. */
export function declarerOf(controller: { prototype: unknown }, name: string): object {
  let owner = controller.prototype as object;
  while (!Object.hasOwn(owner, name)) owner = Object.getPrototypeOf(owner) as object;
  return owner;
}
