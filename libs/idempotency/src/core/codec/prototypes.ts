/** The prototypes between an object and `Object.prototype`, of whichever realm. */
export function classPrototypes(value: object): object[] {
  const prototype = Object.getPrototypeOf(value) as object | null;
  return prototype && Object.getPrototypeOf(prototype)
    ? [prototype, ...classPrototypes(prototype)]
    : [];
}

export function hasMethods(prototype: object): boolean {
  return Reflect.ownKeys(prototype).some((name) => name !== 'constructor');
}

export function hasGetters(prototype: object): boolean {
  return Object.getOwnPropertyNames(prototype).some((name) => getterOf(prototype, name));
}

export function getterOf(owner: object, name: string): (() => unknown) | undefined {
  return (Object.getOwnPropertyDescriptor(owner, name) as { get?: () => unknown })?.get;
}

/** As written, and as TypeScript, Babel, SWC and esbuild compile them. */
const PRIVATE_MEMBER = /this\.#|class_?private_?(field|method)|__private(Add|Get)/i;
const checked = new WeakMap<object, boolean>();

/** Only a constructor can give these to an object, and only the class's source shows them. */
export function hasPrivateMembers(prototype: object): boolean {
  if (!checked.has(prototype)) {
    checked.set(prototype, PRIVATE_MEMBER.test(String(prototype.constructor)));
  }
  return checked.get(prototype)!;
}
