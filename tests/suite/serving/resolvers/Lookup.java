import java.net.InetAddress;
import java.net.UnknownHostException;

/** Prints a name's addresses as Java finds them. */
final class Lookup {
    private Lookup() {}

    public static void main(String[] arguments) throws UnknownHostException {
        for (InetAddress address : InetAddress.getAllByName(arguments[0])) {
            System.out.println(address.getHostAddress());
        }
    }
}
