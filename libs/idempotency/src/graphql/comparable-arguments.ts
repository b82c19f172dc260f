import type { GraphQLInputObjectType, GraphQLResolveInfo, GraphQLType } from 'graphql';
import { classPrototypes, hasPrivateMembers } from '../core/codec/prototypes.js';
import { unreadable } from '../core/fingerprint.js';
import { isScalar, namedType } from './shapes.js';

type Fields = readonly { name: string; type: GraphQLType }[];

/**
 * Part of the stored format. A scalar may parse to a class that hides its value, so that any two
 * would look alike. Such an argument is compared in the form that the scalar serializes it to.
 */
export function comparableArguments(args: object, info: GraphQLResolveInfo): unknown {
  return members(args, info.parentType.getFields()[info.fieldName].args);
}

function members(object: object, fields: Fields): object {
  return Object.fromEntries(
    Object.entries(object).map(([name, value]) => [
      name,
      comparable(value, fields.find((field) => field.name === name)?.type),
    ]),
  );
}

function comparable(value: unknown, wrappedType?: GraphQLType): unknown {
  // The fingerprint reads the first kind by itself, and refuses a promise such as an upload.
  if (typeof value !== 'object' || !value || 'toJSON' in value || 'then' in value) return value;
  if (Array.isArray(value)) return value.map((item) => comparable(item, wrappedType));
  const type = wrappedType && namedType(wrappedType);
  const prototypes = classPrototypes(value);
  if (prototypes.length === 0) {
    if (isScalar(type)) return value;
    return members(
      value,
      Object.values((type as GraphQLInputObjectType | undefined)?.getFields() ?? {}),
    );
  }
  const serialized = isScalar(type) ? type.serialize(value) : value;
  if (serialized === value && prototypes.some(hasPrivateMembers)) {
    throw unreadable(`a ${prototypes[0].constructor.name} with #private members and no toJSON()`);
  }
  return serialized;
}
