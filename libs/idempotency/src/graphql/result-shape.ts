import type {
  GraphQLNamedType,
  GraphQLObjectType,
  GraphQLResolveInfo,
  GraphQLScalarType,
  GraphQLSchema,
  GraphQLUnionType,
} from 'graphql';
import type { Codec } from '../core/codec/codec.js';
import type { Node } from '../core/codec/format.js';
import { lacks } from '../core/codec/known-classes.js';
import { classPrototypes, hasMethods } from '../core/codec/prototypes.js';
import type { Reviver } from '../core/codec/read.js';
import type { Shape } from '../core/codec/write.js';
import { isAbstract, isScalar, namedType } from './shapes.js';

/** A GraphQL scalar is one. */
type Converter = Pick<GraphQLScalarType, 'name' | 'serialize' | 'parseValue'>;

/** Tells the codec what the schema will ask of a mutation's result. */
export class ResultShape implements Reviver {
  constructor(
    private readonly codec: Codec,
    private readonly info: GraphQLResolveInfo,
    private readonly context: unknown,
  ) {}

  /** `property` is a known class's name, a dot, and the name of the property. */
  of(type: GraphQLNamedType | undefined, property?: string): Shape {
    return {
      member: (name, owner) =>
        this.of(typeOfField(this.info.schema, type, name), owner && `${owner}.${name}`),
      nodeOf: (value, isKnown) =>
        (property && !isKnown ? this.declaredNode(value, property) : undefined) ??
        (isScalar(type) ? this.scalarNode(value, type) : undefined),
      takesAsData: async (value) => {
        if (!type || isScalar(type)) return true;
        // A method may be what resolves one of its fields.
        if (classPrototypes(value).some(hasMethods)) return false;
        return !isAbstract(type) || this.resolvesAsData(value, type).catch(() => false);
      },
    };
  }

  scalar(json: string, name: string): unknown {
    const converter = name.includes('.') ? this.converterOf(name) : this.info.schema.getType(name);
    return ((converter as Converter | undefined) ?? lacks(name)).parseValue(JSON.parse(json));
  }

  /** Mercurius's compiler reads a field with no `catch`, but reports an error that it finds there. */
  returnsError(name: string): boolean {
    const types = Object.values(this.info.schema.getTypeMap());
    return types.some((type) => 'getInterfaces' in type && name in type.getFields());
  }

  /** A scalar knows how to write and read its own class. One like `JSON` leaves it to the codec. */
  private scalarNode(value: object, scalar: Converter): Node | undefined {
    const serialized = scalar.serialize(value);
    if (serialized === value) return undefined;
    const json = this.toJson(serialized);
    const again = this.toJson(scalar.serialize(scalar.parseValue(JSON.parse(json))));
    if (again === json) return ['scalar', json, scalar.name];
    throw new TypeError(
      `The scalar ${scalar.name} must parse what it serializes to the same value.`,
    );
  }

  /** Keeps the class of a value such as a decimal, whatever type its field has in the schema. */
  private declaredNode(value: object, property: string): Node | undefined {
    if (!('toJSON' in value)) return undefined;
    try {
      const converter = this.converterOf(property);
      const json = this.toJson(converter.serialize(value));
      const copy = converter.parseValue(JSON.parse(json));
      const isSame = copy instanceof value.constructor && this.toJson(copy) === this.toJson(value);
      return isSame ? ['scalar', json, property] : undefined;
    } catch {
      return undefined;
    }
  }

  /** By the column's transformer, or else by the class that the property is declared with. */
  private converterOf(name: string): Converter {
    const [owner, property] = name.split(/\.(?=[^.]*$)/);
    const { type, columns } = this.codec.classes.named(owner);
    const column = columns?.find(({ propertyName }) => propertyName === property);
    const steps = [column?.transformer ?? []].flat();
    const construct = (json: unknown): unknown => {
      const declared: unknown = Reflect.getMetadata(
        'design:type',
        type.prototype as object,
        property,
      );
      return Reflect.construct(declared as ObjectConstructor, [json]);
    };
    return {
      name,
      serialize: (value) => steps.reduce((last, step) => step.to(last), value),
      parseValue: (json) =>
        steps.length > 0
          ? steps.reduceRight((last, step) => step.from(last), json)
          : construct(json),
    };
  }

  /** A `resolveType` may ask for the class, or only read a member such as `__typename`. */
  private async resolvesAsData(value: object, type: GraphQLUnionType): Promise<boolean> {
    const nameOf = async (data: { __typename?: string }): Promise<unknown> =>
      (await type.resolveType?.(data, this.context, this.info, type)) ?? data.__typename;
    const name = await nameOf({ ...value });
    return !!name && name === (await nameOf(value));
  }

  private toJson(value: unknown): string {
    const { marks } = this.codec.classes;
    return JSON.stringify(value, function (this: object, name, member: unknown) {
      return marks?.excludes(classPrototypes(this), name) ? undefined : member;
    });
  }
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
    .flatMap((owner) => owner.getFields?.()[name] ?? [])
    .map(({ type }) => namedType(type));
  return found.every((type) => type === found[0]) ? found[0] : undefined;
}
