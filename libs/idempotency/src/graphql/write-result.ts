import { types } from 'node:util';
import type {
  GraphQLNamedType,
  GraphQLObjectType,
  GraphQLResolveInfo,
  GraphQLScalarType,
  GraphQLSchema,
} from 'graphql';
import { type Replacer, withoutExcluded } from '../core/json.js';
import type { KnownClasses } from './known-classes.js';
import type { Member, Node, Slot, StoredResult } from './result-format.js';
import {
  classPrototypes,
  hasMethods,
  hasPrivateMembers,
  isAbstract,
  isScalar,
  namedType,
} from './shapes.js';

/** Where a value stands in the result, and its type there if the schema shows it. */
interface Place {
  path: string;
  type?: GraphQLNamedType;
}

const MAKE_IT_KNOWN =
  'Mark its class with @ObjectType() under a name that no other class has, return plain data in ' +
  'its place, or mark the property with @Exclude().';

/**
 * Describes all that a resolver returned, since a retry may select other fields. It throws for what
 * a replay could not have, which happens before the commit.
 */
export async function writeResult(
  result: unknown,
  {
    schema,
    fieldName,
    returnType,
  }: Pick<GraphQLResolveInfo, 'schema' | 'fieldName' | 'returnType'>,
  classes: KnownClasses,
): Promise<StoredResult> {
  const replacer = await withoutExcluded();
  const nodes: Node[] = [];
  const seen = new Map<object, Slot>();
  const add = (node: Node): [number] => [nodes.push(node) - 1];

  async function write(pending: unknown, place: Place): Promise<Slot> {
    // GraphQL awaits every member, such as a DataLoader's promise.
    const value = await pending;
    if (value === null || typeof value === 'string' || typeof value === 'boolean') return value;
    if (value === undefined) return add(['undefined']);
    if (typeof value === 'bigint') return add(['bigint', String(value)]);
    if (Object.is(value, -0)) return add(['number', '-0']);
    if (typeof value === 'number') return isFinite(value) ? value : add(['number', String(value)]);
    if (typeof value !== 'object') {
      throw cannotStore(place, `a ${typeof value}`, 'Return its value, or add a @ResolveField().');
    }
    if (types.isDate(value)) return add(['date', String(value.getTime())]);
    if (Buffer.isBuffer(value)) return add(['bytes', value.toString('base64')]);

    const isCollection = Array.isArray(value) || types.isSet(value) || types.isMap(value);
    const prototypes = isCollection ? [] : classPrototypes(value);
    if (prototypes.length > 0 && isScalar(place.type))
      return add(scalarNode(value, place.type, replacer));
    if (prototypes.length > 0) assertRestorable(prototypes, !!classes.nameOf(value), place);

    if (seen.has(value)) return seen.get(value)!;
    const slot = add(['undefined']);
    seen.set(value, slot);
    nodes[slot[0]] = await (isCollection ? collection(value, place) : object(value, place));
    return slot;
  }

  async function collection(value: Iterable<unknown>, place: Place): Promise<Node> {
    const all = (items: Iterable<unknown>): Promise<Slot[]> =>
      Promise.all([...items].map((item) => write(item, place)));
    if (!types.isMap(value)) return [Array.isArray(value) ? 'list' : 'set', await all(value)];
    return ['map', (await Promise.all([...value].map(all))) as [Slot, Slot][]];
  }

  async function object(value: object, { path, type }: Place): Promise<Node> {
    const names = Object.getOwnPropertyNames(value);
    const shown = replacer?.('', value) ?? value;
    const members = await Promise.all(
      names.map(async (name): Promise<Member> => {
        if (!Object.hasOwn(shown, name)) return [name];
        const place = { path: `${path}.${name}`, type: typeOfField(schema, type, name) };
        return [name, await write(Reflect.get(value, name), place)];
      }),
    );
    const className = classes.nameOf(value);
    return className ? ['object', members, className] : ['object', members];
  }

  return { value: await write(result, { path: fieldName, type: namedType(returnType) }), nodes };
}

/** A scalar knows how to write and read its own class, such as a decimal's. */
function scalarNode(value: object, scalar: GraphQLScalarType, replacer?: Replacer): Node {
  const toJson = (serialized: unknown): string => JSON.stringify(serialized, replacer);
  const json = toJson(scalar.serialize(value));
  const again = toJson(scalar.serialize(scalar.parseValue(JSON.parse(json))));
  if (again === json) return ['scalar', json, scalar.name];
  throw new TypeError(`The scalar ${scalar.name} must parse what it serializes to the same value.`);
}

/** An instance of an unknown class comes back as a plain object, which must make no difference. */
function assertRestorable(prototypes: object[], isKnown: boolean, place: Place): void {
  const what = `an instance of ${prototypes[0].constructor.name}`;
  if (prototypes.some(hasPrivateMembers)) {
    throw cannotStore(place, what, 'Its class has #private members: return plain data instead.');
  }
  if (!isKnown && (prototypes.some(hasMethods) || isAbstract(place.type))) {
    throw cannotStore(place, what, MAKE_IT_KNOWN);
  }
}

function cannotStore({ path }: Place, what: string, fix: string): Error {
  return new TypeError(`@Idempotent() cannot store ${what} at ${path} for a replay. ${fix}`);
}

/** In a union or an interface, it is known only if all the members that have the field agree. */
function typeOfField(
  schema: GraphQLSchema,
  parent: GraphQLNamedType | undefined,
  name: string,
): GraphQLNamedType | undefined {
  if (!parent || isScalar(parent)) return undefined;
  const owners = isAbstract(parent)
    ? schema.getPossibleTypes(parent)
    : [parent as GraphQLObjectType];
  const found = owners
    .flatMap((owner) => owner.getFields()[name] ?? [])
    .map(({ type }) => namedType(type));
  return found.every((type) => type === found[0]) ? found[0] : undefined;
}
