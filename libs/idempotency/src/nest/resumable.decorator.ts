import { misuse } from '../core/exception.js';
import { Execution } from '../core/execution.js';
import { isScopeName, MAX_ID_LENGTH } from '../core/identity.js';
import { copyMetadata, RESUMABLE } from '../transport/metadata.js';

type Method = (...args: never[]) => Promise<unknown>;

/**
 * Marks the method that holds all of an operation's steps. If the client does not come back, an
 * instance calls it again with the same arguments. `name` is stored, so keep it across deploys.
 */
export function Resumable(name: string) {
  return <T extends Method>(
    target: object,
    key: string,
    descriptor: TypedPropertyDescriptor<T>,
  ): void => {
    const method = descriptor?.value;
    if (typeof name !== 'string' || !isScopeName(name)) {
      throw new TypeError(`@Resumable() needs a name of 1 to ${MAX_ID_LENGTH} characters.`);
    }
    if (typeof method !== 'function' || typeof target === 'function' || typeof key !== 'string') {
      throw new TypeError(
        `@Resumable("${name}") belongs on a named method of a provider's instance.`,
      );
    }
    const wrapper = async function (this: unknown, ...args: unknown[]): Promise<unknown> {
      const invoke = (given: unknown[]): unknown => method.apply(this, given as never[]);
      const execution = Execution.current();
      if (!execution?.steps) return invoke(args);
      if (execution.engine.resumables?.has(name) === false) {
        const fix = 'Make its class a singleton provider of a module that loads at start-up.';
        throw execution.refuse(misuse(`@Resumable("${name}") could never be resumed. ${fix}`));
      }
      return execution.steps.call(name, args, invoke);
    };
    descriptor.value = copyMetadata(method, wrapper, key) as unknown as T;
    Reflect.defineMetadata(RESUMABLE, name, target, key);
  };
}
