/**
 * What a step or `run()` gives back for a `T`. An entity keeps its methods, but the compiler cannot
 * tell it from an instance that becomes plain data, so the type lists none.
 */
export type Stored<T> = T extends string | number | bigint | boolean | Date | Uint8Array
  ? T
  : T extends ReadonlyMap<infer K, infer V>
    ? Map<Stored<K>, Stored<V>>
    : T extends ReadonlySet<infer V>
      ? Set<Stored<V>>
      : T extends PromiseLike<infer V>
        ? Promise<Stored<V>>
        : T extends { toJSON(): infer Json }
          ? Json
          : T extends readonly unknown[]
            ? { [K in keyof T]: Stored<T[K]> }
            : T extends object
              ? { [K in keyof T as IsMethod<T[K]> extends true ? never : K]: Stored<T[K]> }
              : T;

/** The first test is for `any`. */
type IsMethod<T> = unknown extends T ? false : [T] extends [CallableFunction] ? true : false;
